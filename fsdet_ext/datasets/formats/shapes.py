"""The axis-aligned box around a shape, as (x1, y1, x2, y2). Angles are in degrees, clockwise in the image."""

import cmath
import math
from collections.abc import Iterable, Sequence

Corners = tuple[float, ...]

EMPTY_BOX: Corners = (0.0, 0.0, 0.0, 0.0)  # `BoxSanitizer` drops and counts it


def enclose_points(points: Iterable[Sequence[float | str]]) -> Corners:
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if not all(map(math.isfinite, xs + ys)):
        return EMPTY_BOX
    return min(xs), min(ys), max(xs), max(ys)


def convert_xywh_box(x: float, y: float, width: float, height: float) -> Corners:
    return x, y, x + width, y + height


def convert_center_box(center_x: float, center_y: float, width: float, height: float) -> Corners:
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def enclose_rotated_box(corners: Corners, angle: float, pivot: tuple[float, float] | None = None) -> Corners:
    """Rotate the box about `pivot`, which defaults to its center."""
    if angle == 0:
        return corners
    x1, y1, x2, y2 = corners
    origin = complex(*pivot) if pivot else complex(x1 + x2, y1 + y2) / 2
    rotation = cmath.rect(1, math.radians(angle))
    points = (origin + (complex(x, y) - origin) * rotation for x in (x1, x2) for y in (y1, y2))
    return enclose_points((round(point.real, 6), round(point.imag, 6)) for point in points)


def enclose_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float, angle: float = 0) -> Corners:
    cosine = math.cos(math.radians(angle))
    sine = math.sin(math.radians(angle))
    width = 2 * math.hypot(radius_x * cosine, radius_y * sine)
    height = 2 * math.hypot(radius_x * sine, radius_y * cosine)
    return convert_center_box(center_x, center_y, width, height)
