"""With transformers 5 installed, mmpretrain's multimodal models raise on import, and so does `mmdet.models`.

Remove when mmpretrain supports transformers 5.
"""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version


def install() -> None:
    try:
        is_incompatible = Version(version("transformers")).major >= 5
    except PackageNotFoundError:
        return
    if is_incompatible:
        from mmpretrain.utils import dependency

        dependency.WITH_MULTIMODAL = False
