"""A loaded detector."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection_predictor import DetectionPredictor, LabeledImage
from fsdet_ext.apis.torch_predictor import COMPONENT_PACKAGES, TorchPredictor
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.models.task_modules.batched_inference import convert_to_instances, detect_in_batches
from fsdet_ext.models.task_modules.class_exclusion import read_exclusion_matrix
from fsdet_ext.structures.detections import Detection, DetectionArrays
from fsdet_ext.structures.metadata import get_class_thresholds

# None of these reads a file or imports a module that its arguments name.
_STOCK_COMPONENTS = {
    *("FasterRCNN", "RetinaNet", "DetDataPreprocessor", "ResNet", "ResLayer", "FPN", "BN"),
    *("RPNHead", "RetinaHead", "AnchorGenerator", "DeltaXYWHBBoxCoder", "nms"),
    *("StandardRoIHead", "SingleRoIExtractor", "RoIAlign", "BBoxHead", "Shared2FCBBoxHead", "NormedLinear"),
    *("MaxIoUAssigner", "RandomSampler", "PseudoSampler", "CrossEntropyLoss", "FocalLoss", "L1Loss", "SmoothL1Loss"),
    *("LoadImageFromFile", "Resize", "PackDetInputs"),
}
_PACKAGE_COMPONENTS = {
    name
    for registry in (MODELS, MODELS.parent, TASK_UTILS, TRANSFORMS, TRANSFORMS.parent)
    for name, component in registry.module_dict.items()
    if component.__module__.startswith(COMPONENT_PACKAGES)
}
COMPONENTS = frozenset(_STOCK_COMPONENTS | _PACKAGE_COMPONENTS)


class Detector(DetectionPredictor, TorchPredictor[list[Detection]]):
    """An mmdet detector."""

    scope = "mmdet"
    components = COMPONENTS

    def _prepare_model(self) -> None:
        self.tile = int(self.stored.info.get("tile", 0))
        self.thresholds = get_class_thresholds(self.stored.info)
        self.is_exclusive = read_exclusion_matrix(self.stored.info)
        self.exclusion_matrix = None if self.is_exclusive is None else self.is_exclusive.numpy()
        class_counts = {*_list_class_counts(self.model), len(self.thresholds)}
        if class_counts != {len(self.classes)}:
            raise ValueError(f"{len(self.classes)} class names, but heads and thresholds for {sorted(class_counts)}")
        prepare_detector(self.model, self.precision, accelerate=self.accelerate)

    def detect_images(self, images: Iterable[Image.Image | Path | LabeledImage]) -> Generator[InstanceData]:
        """The results are tensors on the CPU."""
        with closing(super().detect_images(images)) as detections:
            yield from map(convert_to_instances, detections)

    def _detect_windows(self, images: Iterable[Image.Image], max_pending: int) -> Generator[DetectionArrays]:
        return detect_in_batches(
            self.model.test_step, self.pipeline, images, self.tile, self.batch_size, self.device, max_pending
        )


def _list_class_counts(detector: BaseDetector) -> list[int]:
    """Return the `num_classes` of the detector, or else of its box heads."""
    if hasattr(detector, "num_classes"):
        return [detector.num_classes]
    heads: Any = getattr(getattr(detector, "roi_head", detector), "bbox_head", None)
    if not isinstance(heads, Iterable):
        heads = [heads]
    return [head.num_classes for head in heads if hasattr(head, "num_classes")]
