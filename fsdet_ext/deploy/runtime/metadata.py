"""The schema of an exported model's metadata: one JSON value per key of `metadata_props`. docs/files.md lists them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, get_args

from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.metadata import TaskName
from fsdet_ext.structures.tiling import MIN_TILE

if TYPE_CHECKING:
    from fsdet_ext.apis.torch_predictor import TorchPredictor

FORMAT_VERSION = 1
PRECISIONS = "fp32", "fp16", "int8"
# By output: the internal tensor that holds it before the thresholds and the class exclusion.
CANDIDATE_NAMES = {name: f"candidate_{name}" for name in ("boxes", "scores", "labels", "label")}

_MAX_TILE = 1_000_000
_MAX_EXCLUSIVE_CLASS_COUNT = 10_000  # the exclusion matrix is quadratic in it


@dataclass(frozen=True)
class OnnxMetadata:
    """The fields that a model file also has mean the same as in `ModelMetadata`."""

    task: TaskName
    classes: list[str]
    tile: int = 0  # if positive, the graph takes one window
    intensity: IntensityMapping | None = None
    score_threshold: float = 0.0
    class_thresholds: list[float] | None = None
    overlapping_classes: list[list[str]] | None = None
    class_groups: list[int] | None = None  # the number of classes from `fit`, and from each `add`
    precision: str = "fp32"
    training_hashes: list[str] = field(default_factory=list)

    @staticmethod
    def from_predictor(predictor: TorchPredictor[Any], precision: str = "fp32") -> OnnxMetadata:
        return OnnxMetadata(
            task=predictor.task,
            classes=predictor.classes,
            tile=getattr(predictor, "tile", 0),
            intensity=predictor.intensity,
            score_threshold=predictor.score_threshold,
            class_thresholds=getattr(predictor, "thresholds", None),
            overlapping_classes=predictor.stored.info.get("overlapping_classes"),
            class_groups=predictor.stored.info["model"].get("groups"),
            precision=precision,
            training_hashes=list(predictor.training_hashes),
        )

    def to_properties(self) -> dict[str, str]:
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        return {key: json.dumps(value) for key, value in values.items() if value is not None}

    @staticmethod
    def from_properties(properties: Mapping[str, str], source: object) -> OnnxMetadata:
        """Read and validate the metadata of the file `source`. Unknown keys are ignored."""
        if not {"task", "classes"} <= properties.keys():
            raise FsdetError(f"{source} was not written by `fsdet export`: its metadata has no `task` and `classes`.")
        if properties.get("format_version", str(FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise FsdetError(f"{source} has a `format_version` that this release cannot read. Upgrade fsdet-ext.")
        try:
            keys = [item.name for item in fields(OnnxMetadata) if item.name in properties]
            values = {key: _parse_json(key, properties[key]) for key in keys}
            if values.get("intensity") is not None:
                values["intensity"] = IntensityMapping.from_json(values["intensity"])
            metadata = OnnxMetadata(**values)
            metadata._validate()
        except (OverflowError, ValueError) as error:
            raise FsdetError(f"{source} is corrupt: in its metadata, {error}. Export the model again.") from error
        return metadata

    def _validate(self) -> None:
        def require(key: str, is_valid: object, description: str) -> None:
            if not is_valid:
                raise ValueError(f"`{key}` must be {description}")

        require("task", self.task in get_args(TaskName), " or ".join(get_args(TaskName)))
        require("classes", self.classes and _is_list_of(self.classes, _is_text), "a non-empty list of names")
        names = set(self.classes)
        require("classes", len(names) == len(self.classes), "distinct")
        is_tile = type(self.tile) is int and (not self.tile or MIN_TILE <= self.tile <= _MAX_TILE)
        require("tile", is_tile, f"0 or an integer from {MIN_TILE} to {_MAX_TILE}")
        require("score_threshold", _is_score(self.score_threshold), "a number from 0 to 1")
        require("precision", self.precision in PRECISIONS, " or ".join(PRECISIONS))
        require("training_hashes", _is_list_of(self.training_hashes, _is_text), "a list of strings")
        if self.class_thresholds is not None:
            is_valid = _is_list_of(self.class_thresholds, _is_score) and len(self.class_thresholds) == len(names)
            require("class_thresholds", is_valid, "one number from 0 to 1 per class")
        if self.class_groups is not None:
            is_valid = _is_list_of(self.class_groups, lambda size: type(size) is int and size > 0)
            require("class_groups", is_valid and sum(self.class_groups) == len(names), "a partition of the class count")
        if self.overlapping_classes is not None:

            def is_class_pair(pair: Any) -> bool:
                return _is_list_of(pair, _is_text) and len(pair) == 2 and names.issuperset(pair)

            require("overlapping_classes", _is_list_of(self.overlapping_classes, is_class_pair), "pairs of classes")
            require("classes", len(names) <= _MAX_EXCLUSIVE_CLASS_COUNT, f"at most {_MAX_EXCLUSIVE_CLASS_COUNT} names")


def _parse_json(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"`{key}` must be JSON") from error


def _is_list_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_text(value: object) -> bool:
    """JSON can hold a lone surrogate, which no output file can encode."""
    return isinstance(value, str) and not any("\ud800" <= character <= "\udfff" for character in value)


def _is_score(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1
