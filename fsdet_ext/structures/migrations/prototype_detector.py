"""Names that release 0.1.0 stored for the frozen-backbone detector."""

import re
from collections.abc import Mapping
from typing import Any

_HEAD_PREFIX = re.compile(r"(?:heads|groups\.(?P<index>\d+))\.(?=[a-z])")
_TENSOR_PREFIXES = {  # the first match applies
    "spaces.what.": "projections.semantic.",
    "spaces.where.": "projections.localization.",
    "prototypes.typical": "prototypes.base_mean",
    "proposer.picture.": "proposal_head.geometry_conv.",
    "proposer.match.": "proposal_head.similarity_conv.",
    "proposer.whole.": "proposal_head.global_context.",
    "proposer.middle_again.": "proposal_head.middle_decoder.",
    "proposer.fine_again.": "proposal_head.fine_decoder.",
    "proposer.hidden.": "proposal_head.feature_conv.",
    "proposer.": "proposal_head.",
    "refiner.maps.": "refinement_head.roi_layers.",
    "refiner.mix.": "refinement_head.mlp.",
    "refiner.": "refinement_head.",
    "view.": "adapter.",
}
_PIPELINE = [{"type": "PackPicture"}]  # it left decoding and resizing to the model


def migrate_block(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "FittedDetector":
        block = block | {"type": "FrozenDetector"}
        block["adapter"] = {"dropout": block.pop("dropout", 0.2)}
        block["num_classes"] = sum(block["groups"]) if "groups" in block else None
    elif block.get("pipeline") == _PIPELINE:  # a data set; a run completes the resizing step
        names = "LoadImageFromFile", "LoadAnnotations", "ResizeToPatchGrid", "PackDetInputs"
        block = block | {"pipeline": [{"type": name} for name in names]}
    return block


def migrate_pipeline(pipeline: list[dict[str, Any]], model: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a model file's test pipeline, given its migrated `model` block."""
    if pipeline != _PIPELINE:
        return pipeline
    backbone = model["backbone"]
    patch_size = re.search(r"patch(\d+)", backbone.get("name", "patch14"))
    resize = {
        "type": "ResizeToPatchGrid",
        "patches": backbone.get("patches", 864),
        "stride": int(patch_size[1]) if patch_size else 16,
        "luminance": "adapter" in model,
    }
    meta_keys = ["img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "luminance"]
    return [{"type": "LoadImageFromFile"}, resize, {"type": "PackDetInputs", "meta_keys": meta_keys}]


def migrate_tensor_name(name: str) -> str:
    head = _HEAD_PREFIX.match(name)
    if not head:
        return name
    name = name[head.end() :]
    for old, new in _TENSOR_PREFIXES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
            break
    return f"heads.{head['index'] or 0}.{name}"
