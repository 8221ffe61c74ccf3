"""Whether an image continues a video, and for how many frames each of its detections has been tracked."""

import numpy as np
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.evaluation.boxes import FloatArray, IntArray, compute_iou

_THUMBNAIL_SIZE = (32, 32)
_MIN_CORRELATION = 0.8  # between the thumbnails of consecutive frames
_MIN_TRACK_IOU = 0.5
_PERSISTENCE_WINDOW = 10  # the time constant of the moving average, in frames
_MIN_PERSISTENCE = 0.5


class Tracker:
    """An image continues a video if it resembles the previous one, and recent top detections have stayed in position.

    The second condition excludes a fixed camera's still images of one workpiece after another.
    """

    def __init__(self) -> None:
        self._thumbnail = np.zeros(np.prod(_THUMBNAIL_SIZE))
        self._bboxes = np.zeros((0, 4))
        self._labels = np.zeros(0, int)
        self._track_lengths = np.zeros(0, int)
        self._persistence = 1.0  # the moving average of whether the top detection continues a track

    def track_detections(self, image: Image.Image, detections: InstanceData) -> IntArray | None:
        """Return the number of consecutive earlier frames that had each detection, or None for a still image."""
        thumbnail = _compute_thumbnail(image)
        is_same_scene = thumbnail @ self._thumbnail > _MIN_CORRELATION
        is_same_object = compute_iou(detections.bboxes, self._bboxes) > _MIN_TRACK_IOU
        is_same_object &= (detections.labels[:, None] == self._labels) & is_same_scene
        track_lengths = (is_same_object * (self._track_lengths + 1)).max(1, initial=0)
        if is_same_scene and len(detections):
            is_top_tracked = bool(track_lengths[detections.scores.argmax()])
            self._persistence += (is_top_tracked - self._persistence) / _PERSISTENCE_WINDOW
        self._thumbnail = thumbnail
        self._bboxes = detections.bboxes
        self._labels = detections.labels
        self._track_lengths = track_lengths
        return track_lengths if is_same_scene and self._persistence > _MIN_PERSISTENCE else None


def _compute_thumbnail(image: Image.Image) -> FloatArray:
    """Return a grayscale vector with zero mean and unit norm, so that a dot product is a correlation."""
    pixels = np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX).convert("L"), float).ravel()
    centered = pixels - pixels.mean()
    return centered / max(np.linalg.norm(centered), 1e-9)
