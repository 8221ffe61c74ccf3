"""Workarounds for the OpenMMLab stack on current Python and PyTorch: one per module, with its removal condition."""

from functools import cache
from importlib import import_module

from fsdet_ext.installation import require_training_packages


@cache
def install() -> None:
    """Apply the workarounds that must precede `import mmdet.models`. Each is a no-op where unnecessary."""
    require_training_packages()
    import_module("fsdet_ext.compat.opencv")  # before anything imports mmengine, which imports cv2

    from fsdet_ext.compat import checkpoint_loader, external_configs, find_loader, multimodal

    checkpoint_loader.install()
    external_configs.install()
    find_loader.install()
    multimodal.install()
