"""Reading a config and applying `--cfg-options`."""

import copy
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config, DictAction

from fsdet_ext.engine.components import get_parameter_defaults
from fsdet_ext.engine.custom_imports import import_custom_modules
from fsdet_ext.engine.unused_settings import reject_unused_settings
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.migrations import migrate_settings

# The base configs cannot define these as None, because mmengine does not merge a dict into None.
_OPTIONAL_KEYS = ("val_cfg.type", "base_stage.val_cfg.type")


def read_config(path: Path) -> Config:
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
        import_custom_modules(cfg)
    except Exception as error:  # a config is arbitrary Python
        raise FsdetError(f"The config {path} does not load: {type(error).__name__}: {error}") from error
    for key, value in migrate_settings(cfg.to_dict()).items():  # an earlier release may have generated the file
        cfg[key] = value
    return cfg


def copy_config(cfg: Config) -> Config:
    return Config(copy.deepcopy(cfg.to_dict()), filename=cfg.filename, cfg_text=" ")


def format_config(cfg: Config) -> str:
    """Return the text of a config that repeats the run without any flags, in the default work directory."""
    settings = {**cfg.to_dict(), "work_dir": None, "resume": False}
    return "".join(
        f"{key} = {pformat(value, width=100, compact=True, sort_dicts=False)}\n"
        for key, value in sorted(settings.items())
    )


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs as mmdet's tools do."""
    options = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator or any(value.count(left) != value.count(right) for left, right in ("[]", "()")):
            raise FsdetError(f"--cfg-options takes KEY=VALUE or 'KEY=[A,B]', not {pair!r}.")
        options[key] = DictAction._parse_iterable(value)
    return options


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Merge dotted keys into `cfg`, and reject any key or setting that nothing would read."""
    for key, value in options.items():
        if key not in _OPTIONAL_KEYS:
            _check_option_key(cfg.to_dict(), key)
        cfg.merge_from_dict({key: value})
    reject_unused_settings(cfg, options)


def _check_option_key(settings: Mapping[str, Any], key: str) -> None:
    """A block with a `type` also accepts that component's arguments, and `base_stage.model` the keys of `model`."""
    *parents, name = key.split(".")
    siblings = _get_children(_find_block(settings, parents))
    if parents[:2] in (["base_stage", "model"], ["base_stage", "default_hooks"]):
        siblings = _get_children(_find_block(settings, parents[1:])) | siblings
    parameters = _list_parameters(siblings.get("type"), settings.get("default_scope"))
    if name in (*siblings, *parameters):
        return
    known_keys = [*_list_dotted_keys(settings), *(".".join([*parents, parameter]) for parameter in parameters)]
    matches = [known for known in known_keys if known.endswith(f".{key}")]
    nearest = (matches or get_close_matches(key, known_keys, cutoff=0))[0]
    raise FsdetError(
        f"The config has no setting {key!r}. The nearest is {nearest!r}. Define a new setting in a config file."
    )


def _list_parameters(type_name: object, scope: str | None) -> list[str]:
    constructor_keys = ["paramwise_cfg", "constructor"] if "OptimWrapper" in str(type_name) else []
    return [*constructor_keys, *get_parameter_defaults(type_name, scope)]


def _get_children(block: object) -> dict[str, Any]:
    if isinstance(block, list):
        return {str(index): value for index, value in enumerate(block)}
    return {str(key): value for key, value in block.items()} if isinstance(block, Mapping) else {}


def _find_block(block: object, path: Sequence[str]) -> object:
    for name in path:
        block = _get_children(block).get(name)
    return block


def _list_dotted_keys(block: object, prefix: str = "") -> list[str]:
    keys = []
    for name, child in _get_children(block).items():
        keys += [prefix + name, *_list_dotted_keys(child, f"{prefix}{name}.")]
    return keys
