"""Adds a mixin to the class of an existing module, as `torch.nn.utils.parametrize` does.

Unlike a wrapper module, this keeps attributes, parameter names and `isinstance`. Unlike a `forward` assigned on the
instance, it shows in `print(model)`, and a deep copy or an unpickled module runs its own weights.
"""

from functools import cache

from torch import nn


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Change the class of `module` to a subclass whose name starts with the mixin's. Idempotent."""
    if not isinstance(module, mixin):
        mixins = vars(type(module)).get("_mixins", ())
        module.__class__ = _create_class((mixin, *mixins), get_original_class(module))


def get_original_class(module: nn.Module) -> type:
    """Return the class that `module` had before any `add_mixin`."""
    return vars(type(module)).get("_original_class", type(module))


@cache
def _create_class(mixins: tuple[type, ...], original_class: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return _create_instance, (mixins, original_class), module.__getstate__()

    bases = (*mixins, original_class)
    namespace = {
        "_mixins": mixins,
        "_original_class": original_class,
        "__module__": original_class.__module__,  # cache keys tell custom classes from built-in ones by module
        "__reduce_ex__": reduce,  # pickle cannot import a generated class by name
    }
    return type("".join(base.__name__ for base in bases), bases, namespace)


def _create_instance(mixins: tuple[type, ...], original_class: type) -> nn.Module:
    return object.__new__(_create_class(mixins, original_class))
