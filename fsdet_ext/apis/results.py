"""What `predict` returns: the JSON data of `predictions.json`, with arrays, counts and a drawing."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.apis.image_references import ImageReference
from fsdet_ext.apis.sources import Source, decode_source
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.detections import Detection
from fsdet_ext.visualization.draw import draw_record

if TYPE_CHECKING:
    import supervision

_MAX_NOTEBOOK_SIZE = 1024  # in pixels; a notebook file stores the image


class _Result:
    """`classes` are the model's class names. `frame_index` is None unless the image is a frame or a page."""

    classes: Sequence[str] = ()
    frame_index: int | None = None
    _reference: ImageReference | None = None

    def _to_record(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def plot(self, image: Source | None = None) -> Image.Image:
        """Return a new RGB image with the result drawn on it: on `image` if given, else on the predicted image."""
        if image is not None:
            background = decode_source(image, self._reference.intensity if self._reference else None)
        elif self._reference:
            background = self._reference.get_image()
        else:
            raise FsdetError("This result has no image. Pass one: `result.plot(image)`.")
        return draw_record(background, self._to_record(), self.classes)

    def _repr_png_(self) -> bytes | None:
        """IPython's display protocol. With None, it shows the text."""
        try:
            drawing = self.plot()
        except FsdetError:
            return None
        drawing.thumbnail((_MAX_NOTEBOOK_SIZE, _MAX_NOTEBOOK_SIZE))
        content = io.BytesIO()
        drawing.save(content, "PNG")
        return content.getvalue()


class DetectionResult(_Result, list[Detection]):
    """An image's detections, by descending score. The arrays are computed from the items, so they follow any edit."""

    def _to_record(self) -> Mapping[str, Any]:
        return {"detections": self}

    @property
    def boxes(self) -> NDArray[np.float64]:
        """(n, 4): x1, y1, x2, y2 in pixels."""
        return np.array([detection["box"] for detection in self], np.float64).reshape(-1, 4)

    @property
    def scores(self) -> NDArray[np.float64]:
        return np.array([detection["score"] for detection in self], np.float64)

    @property
    def labels(self) -> NDArray[np.str_]:
        """The class names."""
        return np.array([detection["label"] for detection in self], np.str_)

    @property
    def class_ids(self) -> NDArray[np.int64]:
        """The indices into `classes`."""
        return np.array([self.classes.index(detection["label"]) for detection in self], np.int64)

    def count_by_class(self) -> Counter[str]:
        """Return the number of detections of each detected class. Any other class reads as 0."""
        return Counter(detection["label"] for detection in self)

    def to_supervision(self) -> supervision.Detections:
        """Return the detections for the `supervision` package, with the names in `data["class_name"]`."""
        try:
            import supervision
        except ImportError as error:
            raise FsdetError(f"`to_supervision` needs supervision ({error}). Run `pip install supervision`.") from error
        return supervision.Detections(
            xyxy=self.boxes, confidence=self.scores, class_id=self.class_ids, data={"class_name": self.labels}
        )


class ClassificationResult(_Result, dict[str, Any]):
    """An image's `label` and `score`. The label is None for the unknown class."""

    def _to_record(self) -> Mapping[str, Any]:
        return self


def build_result(
    content: Any, classes: Sequence[str], reference: ImageReference, frame_index: int | None = None
) -> DetectionResult | ClassificationResult:
    """`content` is a result of `Predictor.predict_decoded`."""
    result = ClassificationResult(content) if isinstance(content, dict) else DetectionResult(content)
    result.classes = classes
    result.frame_index = frame_index
    result._reference = reference
    return result
