"""A two-stage detector with `ClassificationCalibration`."""

from typing import Any

from mmdet.models.detectors import TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from fsdet_ext.models.task_modules.inputs import denormalize_images, scale_boxes


@MODELS.register_module()
class CalibratedDetector(TwoStageDetector):
    """Replaces `FasterRCNN`, `MaskRCNN` or `CascadeRCNN`, with the same arguments and weights.

    With a `calibration`, each predicted sample holds the detector's original output as `uncalibrated_instances`.
    """

    def __init__(self, calibration: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.calibration = MODELS.build(calibration) if calibration else None

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        samples = super().predict(batch_inputs, batch_data_samples, rescale)
        if self.calibration is None:
            return samples
        images = []
        detections = []  # in the coordinates of `batch_inputs`
        for padded_image, sample in zip(denormalize_images(batch_inputs, self.data_preprocessor), samples, strict=True):
            height, width = sample.img_shape
            images.append(padded_image[:, :height, :width])
            predicted = sample.pred_instances
            boxes = scale_boxes(predicted.bboxes, *sample.scale_factor) if rescale else predicted.bboxes
            detections.append(InstanceData(bboxes=boxes, labels=predicted.labels, scores=predicted.scores))
        for instances, scores in zip(detections, self.calibration(images, detections), strict=True):
            instances.scores = scores
        for sample, instances, kept in zip(
            samples, detections, self.calibration.rank_detections(detections), strict=True
        ):
            sample.uncalibrated_instances = sample.pred_instances
            sample.pred_instances = sample.pred_instances[kept]
            sample.pred_instances.scores = instances.scores[kept]
        return samples
