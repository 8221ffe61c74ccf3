"""Registers components by importing the modules that define them."""

from importlib import import_module
from pkgutil import iter_modules


def import_modules(*names: str) -> None:
    """Import each `fsdet_ext.NAME`. A package stands for all of its modules, so that a new method is one new file."""
    for name in names:
        module = import_module(f"fsdet_ext.{name}")
        for child in iter_modules(getattr(module, "__path__", ())):
            import_module(f"{module.__name__}.{child.name}")
