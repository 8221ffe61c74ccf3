"""The keys of release 0.1.0's stream config."""

from collections.abc import MutableMapping
from typing import Any

_HEADS_KEYS = {
    "lesson_weight": "pseudo_label_weight",
    "views": "copies_per_example",
    "example_views": "max_example_copies",
    "example_share": "example_ratio",
}
_CLASS_TOLERANCE = 5.0


def migrate_stream_config(cfg: MutableMapping[str, Any]) -> None:
    """Migrate `cfg` in place. An old key overrides the new one that the config inherits."""
    heads = cfg["heads"]
    for old_key, new_key in _HEADS_KEYS.items():
        if old_key in heads:
            heads[new_key] = heads.pop(old_key)
    cfg["guards"]["trusted"].setdefault("class_tolerance", _CLASS_TOLERANCE)
