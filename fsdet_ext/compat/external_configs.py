"""`_base_ = 'mmdet::...'` finds the package through `pkg_resources`, which current setuptools no longer ships.

Remove when mmengine uses importlib for it.
"""

from importlib.util import find_spec
from pathlib import Path

from mmengine.config import config


def get_installed_path(package: str) -> str | None:
    spec = find_spec(package)
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def install() -> None:
    if find_spec("pkg_resources") is None:
        config.get_installed_path = get_installed_path
        config.is_installed = lambda package: get_installed_path(package) is not None
