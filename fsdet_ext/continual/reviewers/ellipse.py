"""The expert reviewer of MCNN-LLS (Chen et al., section 2.2, equation 11): a test for a dark ellipse in the box.

It is not a network, so its errors are independent of the detector's. Equations 7, 9 and 10 are missing from the
available text; `compute_adaptive_threshold` gives our reconstruction.

Departures: the ellipse is a least-squares fit, which a truncated base disturbs less than an enclosing ellipse; and an
accepted box is moved onto the dark region, so that the detector does not train on its localization errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fsdet_ext.compat.opencv import cv2
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.evaluation.boxes import IntArray, compute_iou

# In pixels of the crop that is analyzed.
_BOX_SIZE = 40
_CONTEXT_SIZE = 12  # around the box
_BORDER_WIDTH = 4  # of the frame that gives the background's gray level
_BLOCK_SIZE = 5  # of the adaptive threshold
_EDGE_SIGMA = 1.2  # of the blur that lets nearby edges correlate

_CANNY_THRESHOLDS = (100, 200)
_MIN_REFIT_IOU = 0.25  # a region that overlaps its box this much is analyzed again, in a crop centered on it
_DUPLICATE_IOU = 0.5

_PANEL_SCALE = 3
_PANEL_GAP = 4
_TITLE_HEIGHT = 18

GrayImage = NDArray[Any]  # uint8; OpenCV's type stubs do not keep the element type


@dataclass(frozen=True)
class EllipseFit:
    crop: GrayImage
    binary: GrayImage
    edges: GrayImage
    template: GrayImage  # the outline of the fitted ellipse
    correlation: float  # between the region's edge and `template`, from 0 to 1
    bbox: Sequence[float]  # of the dark region, in image coordinates
    iou: float  # between `bbox` and the reviewed box


def compute_adaptive_threshold(
    gray: NDArray[np.float32], block_size: int, edge_contrast: float, level_weight: float, level: float
) -> NDArray[np.float32]:
    """Return T = m h(-f) + g5 h(f) + A for each pixel, over a window of 3x3 blocks.

    m is the window's mean and g5 its center block's. f is the largest difference between opposite blocks minus
    `edge_contrast`, and h the unit step. A = level_weight * (level - m), so that a flat window is dark only if it is
    below `level`.
    """
    height, width = gray.shape
    g5 = cv2.blur(gray, (block_size, block_size))
    padded = np.pad(g5, block_size, "edge")
    offsets = 0, block_size, 2 * block_size
    blocks = np.stack([padded[y : y + height, x : x + width] for y in offsets for x in offsets])
    m = blocks.mean(0)
    f = np.abs(blocks[:4] - blocks[:4:-1]).max(0) - edge_contrast
    return m * np.heaviside(-f, 0.5) + g5 * np.heaviside(f, 0.5) + level_weight * (level - m)


@MODELS.register_module()
class EllipseReviewer(Reviewer):
    """For dark, roughly elliptic objects, such as tunnel portals.

    Args:
        min_correlation: The minimum correlation between the region's edge and the ellipse's outline.
        min_iou: The minimum IoU between the region's bounding box and the reviewed box.
        edge_contrast: The contrast above which a window lies on an edge, as a fraction of the box's contrast.
        level_weight: How far a window's threshold moves toward the gray level midway between object and background.
        max_background_correlation: A region that fills its box and correlates no better than this is background.
    """

    min_score_ratio = 0.02  # the test does not use the score, and low-scoring objects are the most informative

    def __init__(
        self,
        min_correlation: float = 0.84,
        min_iou: float = 0.6,
        edge_contrast: float = 0.5,
        level_weight: float = 0.5,
        max_background_correlation: float = 0.55,
    ) -> None:
        self.min_correlation = min_correlation
        self.min_iou = min_iou
        self.edge_contrast = edge_contrast
        self.level_weight = level_weight
        self.max_background_correlation = max_background_correlation

    def review(self, image: Image.Image, detections: InstanceData, track_lengths: IntArray | None) -> InstanceData:
        gray = np.asarray(image.convert("L"))
        bboxes = detections.bboxes.copy()
        trusts = np.zeros(len(bboxes))
        for index, bbox in enumerate(detections.bboxes.tolist()):
            fit = self.fit_ellipse(gray, bbox)
            if fit.iou > _MIN_REFIT_IOU and self._compute_trust(fit) <= 0:
                fit = self.fit_ellipse(gray, fit.bbox)
            is_duplicate = (compute_iou(np.array([fit.bbox]), bboxes[trusts != 0]) > _DUPLICATE_IOU).any()
            trusts[index] = 0 if is_duplicate else self._compute_trust(fit)
            if trusts[index] > 0:
                bboxes[index] = fit.bbox
        return InstanceData(bboxes=bboxes, scores=trusts, labels=detections.labels)

    def fit_ellipse(self, gray: GrayImage, bbox: Sequence[float]) -> EllipseFit:
        """Fit an ellipse to the largest dark region in and around `bbox`."""
        crop = _crop_with_context(gray, bbox)
        center = slice(_CONTEXT_SIZE + _BOX_SIZE // 4, -_CONTEXT_SIZE - _BOX_SIZE // 4)
        object_level = np.median(crop[center, center])
        background_level = np.median([[view[:_BORDER_WIDTH], view[-_BORDER_WIDTH:]] for view in (crop, crop.T)])
        threshold = compute_adaptive_threshold(
            crop.astype(np.float32),
            _BLOCK_SIZE,
            self.edge_contrast * (background_level - object_level),
            self.level_weight,
            (object_level + background_level) / 2,
        )
        binary = cv2.morphologyEx(255 * (crop < threshold).astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
        edges = cv2.Canny(binary, *_CANNY_THRESHOLDS)
        template = np.zeros_like(crop)
        contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        contour = max(contours, key=cv2.contourArea, default=crop[:0])
        if object_level >= background_level or len(contour) < _BOX_SIZE:
            return EllipseFit(crop, binary, edges, template, 0.0, bbox, 0.0)

        cv2.ellipse(template, cv2.fitEllipseDirect(contour), (255,), 1, cv2.LINE_AA)
        contour_mask = cv2.drawContours(np.zeros_like(crop), [contour], 0, (255,), 3)
        region_edges = cv2.bitwise_and(edges, contour_mask)
        correlation = cv2.matchTemplate(_blur_edges(region_edges), _blur_edges(template), cv2.TM_CCORR_NORMED).item()

        x, y, width, height = cv2.boundingRect(contour)
        box_fractions = (np.array([x, y, x + width, y + height]) - _CONTEXT_SIZE) / _BOX_SIZE
        region_bbox = np.tile(bbox[:2], 2) + box_fractions * np.tile(np.subtract(bbox[2:], bbox[:2]), 2)
        region_bbox = region_bbox.clip(0, gray.shape[::-1] * 2)
        iou = compute_iou(region_bbox[None], np.array([bbox])).item()
        return EllipseFit(crop, binary, edges, template, correlation, region_bbox.tolist(), iou)

    def draw(self, image: Image.Image, box: Sequence[float]) -> Image.Image:
        """Return a row of panels that show each step for one box, and its trust."""
        fit = self.fit_ellipse(np.asarray(image.convert("L")), box)
        result = f"trust {self._compute_trust(fit):.2f}: match {fit.correlation:.2f}, IoU {fit.iou:.2f}"
        overlay = np.stack([fit.template, fit.edges, fit.edges], 2)
        panels = {"box": fit.crop, "adaptive threshold": fit.binary, "Canny edges": fit.edges, result: overlay}
        size = _PANEL_SCALE * len(fit.crop)
        drawing = Image.new("RGB", (len(panels) * (size + _PANEL_GAP) - _PANEL_GAP, size + _TITLE_HEIGHT), "white")
        for index, (title, panel) in enumerate(panels.items()):
            left = index * (size + _PANEL_GAP)
            drawing.paste(Image.fromarray(panel).resize((size, size), Image.Resampling.NEAREST), (left, _TITLE_HEIGHT))
            ImageDraw.Draw(drawing).text((left + 2, 2), title, "black")
        return drawing

    def _compute_trust(self, fit: EllipseFit) -> float:
        if fit.iou < self.min_iou:
            return 0.0
        if fit.correlation >= self.min_correlation:
            return fit.correlation
        return fit.correlation - 1 if fit.correlation <= self.max_background_correlation else 0.0


def _crop_with_context(gray: GrayImage, bbox: Sequence[float]) -> GrayImage:
    """Return the box and its context as a square. Beyond the image, its edge is replicated."""
    x1, y1, x2, y2 = bbox
    crop_size = _BOX_SIZE + 2 * _CONTEXT_SIZE
    scale = crop_size / _BOX_SIZE
    source_size = max(1, round((x2 - x1) * scale)), max(1, round((y2 - y1) * scale))
    source = cv2.getRectSubPix(gray, source_size, ((x1 + x2 - 1) / 2, (y1 + y2 - 1) / 2))
    interpolation = cv2.INTER_AREA if min(source_size) > crop_size else cv2.INTER_LINEAR
    return cv2.resize(source, (crop_size, crop_size), interpolation=interpolation)


def _blur_edges(edges: GrayImage) -> NDArray[Any]:
    return cv2.GaussianBlur(edges.astype(np.float32), (0, 0), _EDGE_SIGMA)
