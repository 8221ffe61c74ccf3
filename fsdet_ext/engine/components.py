"""The components that a config names: their classes, their parameters and their pretrained weights."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import timm
from mmengine.registry import Registry, root

from fsdet_ext.engine.pretrained import fetch_weights, is_pretrained_name

_NETWORK_NAME_PARAMETERS = ("name", "backbone", "model_name")  # the arguments that can name a timm network


def find_components(type_name: object, scope: str | None) -> list[Any]:
    """Return the classes and functions that a block's `type` can denote, in any of mmengine's registries."""
    if not isinstance(type_name, str):
        return []
    prefix, _, name = type_name.rpartition(".")
    components = [
        registry.module_dict[name]
        for parent in vars(root).values()
        if isinstance(parent, Registry)
        for registry in (parent, parent.children.get(prefix or scope))
        if registry is not None and name in registry.module_dict
    ]
    if prefix:
        with suppress(ImportError, AttributeError, ValueError):  # a registry also accepts an import path
            components.append(pkgutil.resolve_name(type_name))
    return components


def is_subclass_block(block: Mapping[str, object] | None, base_class: type, scope: str | None) -> bool:
    """Return whether a config block builds `base_class` or a subclass of it."""
    components = find_components((block or {}).get("type"), scope)
    return any(isinstance(component, type) and issubclass(component, base_class) for component in components)


def get_parameter_defaults(type_name: object, scope: str | None) -> dict[str, Any]:
    """Return the constructor's parameters, and those of the base classes to which it passes its `**kwargs`."""
    defaults: dict[str, Any] = {}
    for component in find_components(type_name, scope):
        for base in getattr(component, "__mro__", ()):
            if "__init__" not in vars(base):
                continue
            _, *parameters = inspect.signature(base.__init__).parameters.values()
            for parameter in parameters:
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    defaults.setdefault(parameter.name, parameter.default)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                break
    return defaults


def iterate_blocks(settings: object) -> Iterator[Mapping[str, Any]]:
    """Yield every mapping with a `type` in nested `settings`."""
    if isinstance(settings, Mapping):
        if "type" in settings:
            yield settings
        settings = list(settings.values())
    if isinstance(settings, list | tuple):
        for value in settings:
            yield from iterate_blocks(value)


def get_timm_config(block: Mapping[str, Any], scope: str | None) -> timm.models.PretrainedCfg | None:
    """Return timm's config of the network that a component wraps, or None if it wraps none."""
    arguments = get_parameter_defaults(block.get("type"), scope) | dict(block)
    for name in map(arguments.get, _NETWORK_NAME_PARAMETERS):
        if isinstance(name, str) and timm.is_model(name) and ("." not in name or is_pretrained_name(name)):
            return timm.get_pretrained_cfg(name)
    return None


def fetch_component_weights(settings: object, scope: str | None) -> None:
    """Fetch the pretrained `weights` of every component in `settings`, so that no download fails mid-run."""
    for block in iterate_blocks(settings):
        weights = block.get("weights", get_parameter_defaults(block["type"], scope).get("weights"))
        network = get_timm_config(block, scope)
        if weights == "pretrained" and network:
            fetch_weights(f"{network.architecture}.{network.tag}")
        elif isinstance(weights, str) and (network or block["type"] == "TimmWeights" or is_pretrained_name(weights)):
            fetch_weights(weights)
