"""The first step of every pipeline."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS
from PIL import Image

from fsdet_ext.datasets.media.images import convert_samples, read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping

_BGRA_TO_RGBA = [2, 1, 0, 3]


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Like `LoadImageFromFile`, with this package's handling of EXIF rotation, bit depth and transparency.

    It takes a decoded PIL `image`, or else the file `img_path`, or else a gray, BGR or BGRA array `img`. So it can
    follow the stock loader that mmdet's inference APIs require: it then decodes a local file again.

    Args:
        intensity: An `IntensityMapping` as JSON data. An `intensity` object in the input takes precedence.
    """

    def __init__(self, intensity: Mapping[str, float] | None = None) -> None:
        self.intensity = None if intensity is None else IntensityMapping.from_json(intensity)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results.pop("image", None) or self._decode_image(results)
        results["img"] = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)  # as mmdet's pipelines expect
        results["img_shape"] = results["ori_shape"] = image.height, image.width
        return results

    def _decode_image(self, results: Mapping[str, Any]) -> Image.Image:
        intensity = results.get("intensity") or self.intensity
        path = results.get("img_path")
        if "img" not in results or (path and Path(path).is_file()):
            label_size = (results["width"], results["height"]) if "width" in results else None
            return read_image(Path(results["img_path"]), label_size, intensity)
        samples = np.atleast_3d(results["img"])
        channel_count = samples.shape[2]
        samples = samples[..., 0] if channel_count == 1 else samples[..., _BGRA_TO_RGBA[:channel_count]]
        return convert_samples(samples, intensity)


def replace_image_loader(pipeline: Iterable[Any]) -> list[Any]:
    """Return `pipeline` with `LoadImage` in place of a `LoadImageFromFile` step with default arguments.

    Configs name the stock step, because mmdet's inference APIs look for it by name.
    """
    plain_loaders = {"type": "LoadImageFromFile"}, {"type": "LoadImageFromFile", "backend_args": None}
    return [{"type": "LoadImage"} if step in plain_loaders else step for step in pipeline]


def remove_annotation_loader(pipeline: Iterable[Any]) -> list[Any]:
    """mmdet's test pipelines load the annotations, which an image to predict on does not have."""
    return [step for step in pipeline if step["type"] != "LoadAnnotations"]


def restore_tuples(pipeline: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a pipeline from JSON with tuples in place of its list arguments, as mmcv's transforms require."""
    return [
        {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()} for step in pipeline
    ]
