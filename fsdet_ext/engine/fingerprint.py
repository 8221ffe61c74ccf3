"""Cache keys that cover code: a subclass, or an edit of one, must not reuse what other code computed."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsdet_ext.engine.components import find_components, iterate_blocks
from fsdet_ext.engine.model_file import digest_tensors
from fsdet_ext.files import digest_files, digest_json

_PACKAGE = "fsdet_ext"
_FRAMEWORKS = frozenset({_PACKAGE, "torch", "torchvision", "timm", "mmcv", "mmdet", "mmengine", "mmpretrain"})
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SCALARS = (type(None), bool, int, float, complex, str, bytes, slice, Enum, PurePath, np.generic, torch.dtype)
_FILE_PARAMETERS = ("weights", "checkpoint", "pretrained")


def digest_network(network: nn.Module) -> str:
    """Return a key for what `network` computes: its tensors, and the code, attributes and hooks of every submodule."""
    layers = dict(network.named_modules())
    visited = set(map(id, layers.values()))
    return digest_json(
        [
            digest_tensors(dict(network.named_parameters()) | dict(network.named_buffers())),
            digest_code(dict.fromkeys(map(type, layers.values()))),
            {name: _describe_layer(layer, visited) for name, layer in layers.items()},
        ]
    )


def digest_code(definitions: Iterable[Any]) -> str:
    """Return a key for the code of these classes, with their base classes, and functions."""
    return digest_json([_describe_code(base) for definition in definitions for base in _list_bases(definition)])


@cache
def digest_functions(*functions: Callable[..., Any]) -> str:
    """`digest_code`, memoized for use per image."""
    return digest_code(functions)


def describe_external_inputs(settings: object, scope: str | None, known_files: Collection[Path] = ()) -> dict[str, Any]:
    """Return what `settings` depend on beyond their text: custom components' code, and local weight files.

    The result is empty for built-in components, so that a trained stage stays valid across releases.
    """
    inputs: dict[str, Any] = {}
    for block in iterate_blocks(settings):
        bases = [base for component in find_components(block["type"], scope) for base in _list_bases(component)]
        custom_bases = list(filter(_is_custom, bases))
        if custom_bases:
            inputs[f"code of {block['type']}"] = [_describe_code(base) for base in custom_bases]
        for value in map(block.get, _FILE_PARAMETERS):
            path = Path(value).expanduser() if isinstance(value, str) else None
            if path and path.is_file() and path not in known_files:
                inputs[f"content of {value}"] = digest_files([path])
    return inputs


def _list_bases(definition: Any) -> tuple[Any, ...]:
    return getattr(definition, "__mro__", (definition,))


def _get_module_name(definition: Any) -> str:
    return definition.__name__ if isinstance(definition, ModuleType) else definition.__module__ or "builtins"


def _is_custom(definition: Any) -> bool:
    package = _get_module_name(definition).partition(".")[0]
    return package not in _FRAMEWORKS and package not in sys.stdlib_module_names


def _describe_code(definition: Any) -> list[Any]:
    module_name = _get_module_name(definition)
    package = module_name.partition(".")[0]
    description = [module_name, definition.__qualname__]
    if not _is_custom(definition):
        source = _digest_source(module_name) if package == _PACKAGE else None
        return [*description, str(getattr(sys.modules.get(package), "__version__", "")), source]
    # Bytecode too: a class from a notebook has no source file.
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
    bytecode = [_describe_constant(function.__code__) for function in functions if isinstance(function, FunctionType)]
    return [*description, bytecode, [_digest_source(name) for name in _list_local_imports(module_name)]]


def _describe_constant(constant: object) -> Any:
    if isinstance(constant, CodeType):
        return [constant.co_code.hex(), constant.co_names, list(map(_describe_constant, constant.co_consts))]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)


def _get_source_path(module_name: str) -> Path | None:
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(filename) if filename and Path(filename).is_file() else None


def _digest_source(module_name: str) -> str | None:
    path = _get_source_path(module_name)
    return digest_files([path]) if path else None


def _list_local_imports(module_name: str) -> list[str]:
    """Return the module and the custom modules that it imports, transitively, except other installed packages."""
    package = module_name.partition(".")[0]
    site_packages = sysconfig.get_path("purelib")
    names = [module_name]
    for name in names:
        for imported in _parse_imports(name):
            path = _get_source_path(imported)
            if imported in names or path is None or not _is_custom(sys.modules[imported]):
                continue
            if imported.partition(".")[0] == package or not path.is_relative_to(site_packages):
                names.append(imported)
    return sorted(names)


def _parse_imports(module_name: str) -> Iterator[str]:
    """Yield every name in the module's top-level import statements that may denote a module."""
    path = _get_source_path(module_name)
    if path is None or path.suffix != ".py":
        return
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            parent = resolve_name(
                "." * statement.level + (statement.module or ""), sys.modules[module_name].__package__
            )
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in statement.names)


def _describe_layer(layer: nn.Module, visited: set[int]) -> list[Any]:
    """A framework's private attributes are derived state, such as memoized tensors. A custom class's may be options."""
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if name not in _MODULE_INTERNALS and (_is_custom(type(layer)) or not name.startswith("_"))
    }
    hooks = [list(getattr(layer, name).values()) for name in _HOOK_ATTRIBUTES]
    return [type(layer).__qualname__, _describe_value([attributes, hooks], visited)]


def _describe_value(value: Any, visited: set[int]) -> Any:
    """Return JSON data that differs for different values, and holds no memory address."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, Tensor):
        return [list(value.shape), digest_tensors({"": value})]
    if isinstance(value, np.ndarray):
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, ModuleType):
        return value.__name__
    if id(value) in visited:
        return None
    visited.add(id(value))
    try:
        return _describe_object(value, partial(_describe_value, visited=visited))
    finally:
        visited.remove(id(value))


def _describe_object(value: Any, describe: partial[Any]) -> Any:
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(map(digest_json, map(describe, value)))
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return describe([value.__func__, value.__self__])
    if isinstance(value, FunctionType) and _is_custom(value):
        captured = []
        for variable in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                captured.append(variable.cell_contents)
        return [_describe_code(value), describe([value.__defaults__, captured])]
    if isinstance(value, type | FunctionType):
        return digest_code([value])
    name = getattr(value, "__name__", "")  # of a built-in function
    return [digest_code([type(value)]), str(name), describe(getattr(value, "__dict__", None))]
