"""Names that release 0.1.0 stored for few-shot classifiers."""

import re
from typing import Any

_COMPONENT_NAMES = {"PoolDataset": "ImageListDataset"}
_ARGUMENT_NAMES = {"EpisodeDataset": {"pictures": "image_count"}, "ToSquare": {"grey": "grayscale"}}
_TUNING_HEADS = ("BaselinePlusHead", "CentreTuningHead")
_TENSOR_PREFIXES = {
    r"head\.pictures\.": "head.image_projection.",  # CLFSHead
    r"head\.labels\.": "head.label_projection.",
    r"head\.unit\.": "head.cl2n.",  # ACL2NHead, SimpleShotHead
    r"head\.supports\.": "head.support_encoder.",  # MatchingNetHead
    r"head\.reader\.": "head.query_encoder.",
    r"head\.of_(class|query)\.": r"head.\1_conv.",  # RelationNetHead
    r"(backbone\.\d+)\.near\.": r"\1.single_conv.",  # AFPResNet10
    r"(backbone\.\d+)\.far\.": r"\1.double_conv.",
    r"(backbone\.\d+)\.excite\.": r"\1.se.",
}


def migrate_block(block: dict[str, Any]) -> dict[str, Any]:
    block = _rename_keys(block, _ARGUMENT_NAMES.get(block["type"], {}))
    block["type"] = _COMPONENT_NAMES.get(block["type"], block["type"])
    if block["type"] in _TUNING_HEADS and block.get("test_cfg"):
        block["test_cfg"] = _rename_keys(block["test_cfg"], {"batch": "batch_size"})
    return block


def _rename_keys(block: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """An old key overrides the new one, which the block may have inherited from a bundled config."""
    current = {key: value for key, value in block.items() if key not in new_names}
    return current | {new_names[key]: value for key, value in block.items() if key in new_names}


def migrate_tensor_name(name: str) -> str:
    for pattern, replacement in _TENSOR_PREFIXES.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name
