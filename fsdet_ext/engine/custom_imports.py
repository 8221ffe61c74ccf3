"""Imports a config's `custom_imports`, also from the config's directory and the working directory."""

import sys
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings


def import_custom_modules(cfg: Config) -> None:
    """Import the modules, and record their local directories in `cfg.import_paths`.

    A generated config, such as `resolved_config.py`, lies in another directory, and finds the modules by that key.
    """
    settings = cfg.get("custom_imports") or {}
    imports = settings.get("imports") or []
    packages = {name.partition(".")[0] for name in ([imports] if isinstance(imports, str) else imports)} - {"fsdet_ext"}
    candidates = [
        *cfg.get("import_paths", ()),
        *(path.resolve().parent for path in list_config_sources(cfg)),
        Path.cwd(),
    ]
    invalidate_caches()
    directories = []
    for package in sorted(packages):
        directory = next((str(path) for path in candidates if PathFinder.find_spec(package, [str(path)])), None)
        if directory and directory not in directories:
            directories.append(directory)
    if directories:
        cfg.import_paths = directories
    sys.path += [directory for directory in directories if directory not in sys.path]  # last, so they shadow nothing
    import_modules_from_strings(imports, settings.get("allow_failed_imports", False))


def list_config_sources(cfg: Config) -> list[Path]:
    """Return the config file and its `_base_` files. `Config.text` has the absolute path of each on a separate line."""
    return [Path(cfg.filename), *(path for path in map(Path, cfg.text.splitlines()) if path.is_absolute())]
