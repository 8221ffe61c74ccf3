"""The model file, `NAME.safetensors`, and the labeled examples beside it, `NAME.examples.safetensors`.

docs/files.md specifies both formats.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write, check_format
from fsdet_ext.structures.metadata import ModelMetadata
from fsdet_ext.structures.migrations import migrate_metadata, migrate_state

FORMAT = "fsdet_ext.model"
VERSION = 3
EXAMPLES_FORMAT = "fsdet_ext.examples"
EXAMPLES_VERSION = 1
FILE_NAME = "model.safetensors"
EXAMPLES_SUFFIX = ".examples.safetensors"

_METADATA_KEY = "fsdet_ext"
_EXAMPLES_KEY = "examples"  # the header key of the annotations, and the prefix of the image tensors
_EXAMPLES_DIGEST_KEY = "examples_sha256"
_MAX_SETTING_VALUE = 100_000  # larger than any real size or count; it bounds a corrupt file's memory use
# Settings that make mmengine or mmdet read a file, fetch a URL or import a package.
_LOADER_KEYS = ("init_cfg", "pretrained", "_scope_", "file_client_args", "backend_args")


@dataclass(frozen=True)
class StoredExample:
    jpeg: bytes
    annotation: dict[str, Any]


@dataclass(frozen=True)
class StoredModel:
    """`examples_error` says why `examples` is empty although the model was saved with examples."""

    state: dict[str, Tensor]
    info: ModelMetadata
    examples: Sequence[StoredExample] = ()
    examples_error: str | None = None

    def describe_missing_examples(self) -> str:
        return self.examples_error or "The model was saved without its labeled examples."


def remove_examples(model: StoredModel) -> StoredModel:
    return StoredModel(model.state, model.info)


def get_examples_path(model_path: Path) -> Path:
    return model_path.with_name(model_path.name.removesuffix(".safetensors") + EXAMPLES_SUFFIX)


def digest_tensors(state: Mapping[str, Tensor]) -> str:
    content = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        content.update(name.encode())
        content.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()


def check_model_output(path: Path) -> None:
    """Raise unless a model can be saved at `path` without its examples overwriting a foreign file."""
    if path.name.endswith(EXAMPLES_SUFFIX):
        raise FsdetError(f"{path} cannot name a model: the suffix {EXAMPLES_SUFFIX} is reserved for its examples.")
    examples_path = get_examples_path(path)
    if examples_path.exists():
        try:
            _read_tensor_file(examples_path, EXAMPLES_FORMAT, EXAMPLES_VERSION)
        except FsdetError as error:
            raise FsdetError(
                f"Saving {path} would replace {examples_path}, which is not an intact examples file. "
                "Move that file, or choose another name."
            ) from error


def write_model_file(path: Path, model: StoredModel) -> None:
    """Write the model and its examples file. The examples file of a replaced model is replaced or deleted with it."""
    check_model_output(path)
    examples_path = get_examples_path(path)
    with ExitStack() as files:  # neither file is renamed before both are written
        _save_model(files.enter_context(atomic_write(path)), path, model)
        if model.examples:
            _save_examples(files.enter_context(atomic_write(examples_path)), examples_path, model.examples)
    if not model.examples:
        examples_path.unlink(missing_ok=True)


def write_weights_only(path: Path, model: StoredModel) -> None:
    """Write only the model file. It keeps its examples' digest, so it accepts them if they are copied beside it."""
    with atomic_write(path) as partial_path:
        _save_model(partial_path, path, model)


def write_examples_file(model_path: Path, examples: Sequence[StoredExample]) -> None:
    path = get_examples_path(model_path)
    with atomic_write(path) as partial_path:
        _save_examples(partial_path, path, examples)


def write_tensors(path: Path, state: dict[str, Tensor]) -> None:
    with atomic_write(path) as partial_path:
        _save_tensors(partial_path, path, state, None)


def read_model_file(path: Path) -> StoredModel:
    """Read a model of any released version. Missing or corrupt examples do not prevent prediction."""
    if not path.is_file():
        raise FsdetError(f"There is no model file at {path}. `fsdet fit` and `fsdet train` create one.")
    if path.name.endswith(EXAMPLES_SUFFIX) and _get_model_path(path).is_file():
        raise FsdetError(f"{path} holds a model's examples. The model file is {_get_model_path(path)}.")
    state, header = _read_tensor_file(path, FORMAT, VERSION)
    if header["format_version"] < VERSION:
        state = migrate_state(state)
        header = dict(migrate_metadata(header))
    if header["format_version"] == 1:
        return _migrate_version_1(path, state, header)
    model = StoredModel(state, _extract_metadata(header))
    if _EXAMPLES_DIGEST_KEY not in header:
        return model
    try:
        return replace(model, examples=_read_examples(get_examples_path(path), header[_EXAMPLES_DIGEST_KEY]))
    except (FsdetError, OSError) as error:
        return replace(model, examples_error=str(error))


def _get_model_path(examples_path: Path) -> Path:
    return examples_path.with_name(examples_path.name.removesuffix(EXAMPLES_SUFFIX) + ".safetensors")


def _extract_metadata(header: Mapping[str, Any]) -> ModelMetadata:
    container_keys = "format", "format_version", "sha256", _EXAMPLES_KEY, _EXAMPLES_DIGEST_KEY
    return cast(ModelMetadata, {key: value for key, value in header.items() if key not in container_keys})


def _migrate_version_1(path: Path, state: dict[str, Tensor], header: Mapping[str, Any]) -> StoredModel:
    """Version 1 embeds the examples, under the tensor names and the header key that the examples file now has."""
    weights = {name: tensor for name, tensor in state.items() if not name.startswith(f"{_EXAMPLES_KEY}.")}
    return StoredModel(weights, _extract_metadata(header), _unpack_examples(path, state, header))


def _read_examples(path: Path, expected_digest: object) -> list[StoredExample]:
    if not path.is_file():
        raise FsdetError(f"The model's labeled examples, {path}, are missing. Copy that file beside the model.")
    examples = _unpack_examples(path, *_read_tensor_file(path, EXAMPLES_FORMAT, EXAMPLES_VERSION))
    if _digest_examples(examples) != expected_digest:
        raise FsdetError(f"{path} holds the examples of another model. Copy the file that was saved with this one.")
    return examples


def _unpack_examples(path: Path, state: Mapping[str, Tensor], header: Mapping[str, Any]) -> list[StoredExample]:
    try:
        return [
            StoredExample(state[f"{_EXAMPLES_KEY}.{index}"].numpy().tobytes(), dict(annotation))
            for index, annotation in enumerate(header.get(_EXAMPLES_KEY, ()))
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise FsdetError(f"{path} is corrupt: its examples do not match their annotations ({error!r}).") from error


def _digest_examples(examples: Sequence[StoredExample]) -> str:
    content = hashlib.sha256()
    for example in examples:
        content.update(example.jpeg)
        content.update(json.dumps(example.annotation, sort_keys=True).encode())
    return content.hexdigest()


def _save_model(partial_path: Path, path: Path, model: StoredModel) -> None:
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state.items()}
    header = {"format": FORMAT, "format_version": VERSION, **model.info}
    if model.examples:
        header[_EXAMPLES_DIGEST_KEY] = _digest_examples(model.examples)
    _save_tensors(partial_path, path, state, header)


def _save_examples(partial_path: Path, path: Path, examples: Sequence[StoredExample]) -> None:
    state = {
        f"{_EXAMPLES_KEY}.{index}": torch.frombuffer(bytearray(example.jpeg), dtype=torch.uint8)
        for index, example in enumerate(examples)
    }
    annotations = [example.annotation for example in examples]
    header = {"format": EXAMPLES_FORMAT, "format_version": EXAMPLES_VERSION, _EXAMPLES_KEY: annotations}
    _save_tensors(partial_path, path, state, header)


def _save_tensors(partial_path: Path, path: Path, state: dict[str, Tensor], header: dict[str, Any] | None) -> None:
    """Write `partial_path`. Errors name the final `path`."""
    metadata = {_METADATA_KEY: json.dumps(header | {"sha256": digest_tensors(state)})} if header else None
    try:
        save_file(state, partial_path, metadata)
    except SafetensorError as error:
        raise FsdetError(f"Could not write {path}: {error}") from error


def _read_tensor_file(path: Path, format_name: str, max_version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        # Not mmap: overwriting the file later would change the loaded tensors, or raise SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
            check_format(path, header, format_name, max_version)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, ValueError, RecursionError) as error:
        kind = "a model file" if format_name == FORMAT else "an examples file"
        raise FsdetError(f"{path} is corrupt, or is not {kind} of fsdet_ext ({error}).") from error
    if header.get("sha256") != digest_tensors(state):
        raise FsdetError(f"{path} is corrupt: its tensors do not match their checksum. Copy it again.")
    return state, header


def remove_loader_keys(settings: Any) -> Any:
    """Return `settings` as plain JSON data, without the keys that say where weights or code come from."""
    if isinstance(settings, Mapping):
        return {key: remove_loader_keys(value) for key, value in settings.items() if key not in _LOADER_KEYS}
    return [remove_loader_keys(value) for value in settings] if isinstance(settings, list | tuple) else settings


def check_components(settings: Any, allowed: Collection[str], source: Path) -> None:
    """Reject settings that name a component outside `allowed`: a registry would import and call any dotted `type`."""
    if isinstance(settings, Mapping):
        name = settings.get("type")
        if "type" in settings and not (isinstance(name, str) and name in allowed):
            raise FsdetError(
                f"{source} names the component {name!r}, which a model file may not build. "
                "If you trained it, pass its config: `fsdet predict --config CONFIG`, or `fsdet test CONFIG MODEL`."
            )
        for key in _LOADER_KEYS:
            if key in settings:
                raise FsdetError(f"{source} holds the setting {key!r}, which a model file may not use.")
        settings = list(settings.values())
    if isinstance(settings, int | float) and not abs(settings) <= _MAX_SETTING_VALUE:
        raise FsdetError(
            f"{source} is corrupt: it holds the setting {settings}, and the limit is {_MAX_SETTING_VALUE}."
        )
    if isinstance(settings, list):
        for value in settings:
            check_components(value, allowed, source)
