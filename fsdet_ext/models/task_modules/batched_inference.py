"""Batched, tiled detection. `fsdet predict` calls it directly, and mmdet's inference APIs through `PackTiles`."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform, Compose
from mmdet.models.detectors import BaseDetector
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor

from fsdet_ext.datasets.transforms.loading import LoadImage
from fsdet_ext.engine.batching import get_default_batch_size, stack_on_device
from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.tiled_inference import detect_in_windows

type Pipeline = Callable[[dict[str, Any]], Any]
type TestStep = Callable[[dict[str, Any]], Sequence[DetDataSample]]


def detect_in_batches(
    test_step: TestStep,
    pipeline: Pipeline,
    images: Iterable[Image.Image],
    tile: int,
    batch_size: int,
    device: torch.device,
    max_pending: int,
) -> Generator[DetectionArrays]:
    """`detect_in_windows` for an mmdet detector, whose test `pipeline` starts with `LoadImage`."""

    def preprocess(image: Image.Image) -> dict[str, Any]:
        return pipeline({"image": image, "img_id": 0, "img_path": None})

    def get_shape(packed: dict[str, Any]) -> tuple[int, ...] | None:
        return getattr(packed["inputs"], "shape", None)

    @torch.no_grad()
    def detect_batch(batch: list[dict[str, Any]]) -> list[DetectionArrays]:
        inputs = [packed["inputs"] for packed in batch]
        samples = test_step(
            {
                "inputs": stack_on_device(inputs, device) if isinstance(inputs[0], Tensor) else inputs,
                "data_samples": [packed["data_samples"] for packed in batch],
            }
        )
        return _copy_to_host([sample.pred_instances for sample in samples])

    return detect_in_windows(images, tile, preprocess, get_shape, detect_batch, batch_size, max_pending)


def _copy_to_host(detections: Sequence[InstanceData]) -> list[DetectionArrays]:
    """One device-to-host copy for the whole batch."""
    boxes = torch.cat([instances.bboxes for instances in detections]).float()
    scores = torch.cat([instances.scores for instances in detections]).float()
    labels = torch.cat([instances.labels for instances in detections]).float()
    table = torch.column_stack([boxes, scores, labels]).cpu().numpy()
    offsets = np.cumsum([len(instances.scores) for instances in detections])[:-1]
    return [
        DetectionArrays(rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64))
        for rows in np.split(table, offsets)
    ]


def convert_to_instances(detections: DetectionArrays) -> InstanceData:
    return InstanceData(**{name: torch.from_numpy(array) for name, array in vars(detections).items()})


@dataclass(frozen=True)
class _TiledImage:
    image: Image.Image
    tile: int
    pipeline: Pipeline


@TRANSFORMS.register_module()
class PackTiles(BaseTransform):
    """The last step of a tiled test pipeline, for a `TiledDetector`. Tiles are cropped as the model needs them.

    Args:
        tile: The tile size in pixels.
        transforms: The steps for each tile, ending with `PackDetInputs`.
    """

    def __init__(self, tile: int, transforms: Sequence[dict[str, Any]]) -> None:
        self.tile = tile
        self.pipeline = Compose([LoadImage(), *transforms])

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = Image.fromarray(results["img"][:, :, ::-1])
        metainfo = {key: results[key] for key in ("img_id", "img_path", "ori_shape") if key in results}
        return {
            "inputs": _TiledImage(image, self.tile, self.pipeline),
            "data_samples": DetDataSample(metainfo=metainfo),
        }


class TiledDetector(BaseDetector):
    """A base class whose `test_step` also takes the output of `PackTiles`."""

    def test_step(self, data: dict[str, Any]) -> list[DetDataSample]:
        test_step = super().test_step
        if not isinstance(data["inputs"][0], _TiledImage):
            return test_step(data)
        device = self.data_preprocessor.device
        batch_size = get_default_batch_size(device)
        for tiled, sample in zip(data["inputs"], data["data_samples"], strict=True):
            (detections,) = detect_in_batches(
                test_step, tiled.pipeline, [tiled.image], tiled.tile, batch_size, device, max_pending=batch_size
            )
            sample.pred_instances = convert_to_instances(detections).to(device)
        return data["data_samples"]
