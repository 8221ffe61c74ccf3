"""The reviewer interface, and the reviewer that accepts every detection."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.evaluation.boxes import FloatArray, IntArray


class Reviewer:
    """Turns a frame's detections into pseudo-labels."""

    min_score_ratio: ClassVar[float] = 1.0  # detections below this fraction of their class's threshold are not reviewed
    min_scores: FloatArray  # per class

    def prepare(self, examples: Sequence[Sample], classes: Sequence[str], thresholds: Sequence[float]) -> None:
        """Called once, with the labeled examples and the model's classes and score thresholds."""
        self.min_scores = self.min_score_ratio * np.array(thresholds)

    def review(self, image: Image.Image, detections: InstanceData, track_lengths: IntArray | None) -> InstanceData:
        """Return `bboxes`, `scores` and `labels` arrays, with a trust from -1 to 1 as the score. Boxes may move.

        A box with a positive trust is trained as an object, one with a negative trust as background, and one with 0
        is ignored.

        Args:
            detections: NumPy arrays, by descending score. They must not be modified.
            track_lengths: The number of consecutive earlier frames that had each detection, or None for a still image.
        """
        raise NotImplementedError


@MODELS.register_module()
class NoReviewer(Reviewer):
    """Plain self-training: every detection above its threshold is a pseudo-label, with its score as the trust."""

    def review(self, image: Image.Image, detections: InstanceData, track_lengths: IntArray | None) -> InstanceData:
        return detections
