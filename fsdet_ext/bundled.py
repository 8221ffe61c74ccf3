"""Locates the bundled configs."""

from pathlib import Path

from fsdet_ext.errors import FsdetError


def get_configs_directory() -> Path:
    """Return `configs/`, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def list_bundled_configs() -> list[str]:
    directory = get_configs_directory()
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*.py"))
    return sorted(name for name in names if not name.startswith("_base_"))


def find_config(name: str) -> Path:
    """Return the file `name`, or else the bundled config of that name. The prefix `configs/` is optional."""
    for path in (Path(name), get_configs_directory() / name.removeprefix("configs/")):
        if path.is_file():
            return path
    raise FsdetError(f"There is no config {name}. The bundled configs are: {', '.join(list_bundled_configs())}.")
