"""The input normalization of a classifier, which `mean="auto", std="auto"` leaves to its backbone."""

from collections.abc import Mapping
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from fsdet_ext.engine.components import get_timm_config

_IMAGENET_STATISTICS = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


def resolve_normalization(
    data_preprocessor: Mapping[str, Any] | None,
    backbone: Mapping[str, Any],
    trained_preprocessor: Mapping[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Return the `data_preprocessor` settings with "auto" replaced by RGB values from 0 to 255.

    They are those of `trained_preprocessor`, with which existing weights were trained, else those of a timm
    `backbone`, else ImageNet's.
    """
    if data_preprocessor is None:
        return None
    resolved = dict(data_preprocessor)
    for key, imagenet_values in _IMAGENET_STATISTICS.items():
        if resolved.get(key) != "auto":
            continue
        if trained_preprocessor is not None:
            resolved[key] = trained_preprocessor.get(key)
        else:
            values = getattr(get_timm_config(backbone, "mmpretrain"), key, imagenet_values)
            resolved[key] = [round(255 * value, 4) for value in values]
    return resolved
