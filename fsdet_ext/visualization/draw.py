"""Detections drawn on an image, with Pillow: a class name is text in any script, never markup."""

import colorsys
import io
import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypedDict

from PIL import Image, ImageDraw, ImageFont, ImageOps

from fsdet_ext.files import atomic_write
from fsdet_ext.structures.detections import Detection

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Color = tuple[int, ...]

WARNING_COLOR = (255, 200, 0)  # fully saturated, which no class color is
_CLASS_SATURATION = 0.65
_HUE_STEP = 0.618  # the golden ratio keeps the hues of consecutive classes apart
_MIN_CLASSIFIED_SIZE = 200  # a smaller image is enlarged, so that its label is legible
_MIN_FONT_SIZE = 11
_FONT_SIZE_DIVISOR = 40
_LINE_SPACING = 1.3
_TEXT_PADDING = 2
_MIN_CLOSE_UP_RADIUS = 60
_CLOSE_UP_RADIUS_RATIO = 1.5
_GROUND_TRUTH_COLOR = "#19e64b"
_PREDICTION_COLOR = "#ff3030"
_JPEG_QUALITY = 90
_CACHED_WORD_COUNT = 1024  # 101 scores, the class names and the recent track ids

# Pillow's default font is Latin only. It finds these by name on Linux, Windows or macOS.
_FALLBACK_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf"),
    *("arial.ttf", "msyh.ttc", "malgun.ttf", "Arial Unicode.ttf", "PingFang.ttc"),
)


class Classification(TypedDict):
    label: str | None  # None for an unknown class
    score: float


def draw_detections(image: Image.Image, detections: Sequence[Detection], classes: Sequence[str]) -> Image.Image:
    """Return a copy of `image` with `detections`, the highest scores on top."""
    drawing = image.copy()
    canvas = ImageDraw.Draw(drawing)
    line_width = _compute_line_width(image)
    for detection in sorted(detections, key=lambda detection: detection["score"]):
        color = get_class_color(classes.index(detection["label"]))
        x1, y1, x2, y2 = detection["box"]
        canvas.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=color, width=line_width)
        track_id = detection.get("track_id")
        words = [*([f"#{track_id}"] if track_id else []), detection["label"], f"{detection['score']:.2f}"]
        _draw_caption(drawing, (x1, y1), words, color, "black")
    return drawing


def draw_record(image: Image.Image, record: Mapping[str, Any], classes: Sequence[str]) -> Image.Image:
    """Draw a record of `predictions.json`. A classifier's result is a frame around the whole image."""
    if "detections" in record:
        return draw_detections(image, record["detections"], classes)
    if max(image.size) < _MIN_CLASSIFIED_SIZE:
        image = ImageOps.contain(image, (_MIN_CLASSIFIED_SIZE, _MIN_CLASSIFIED_SIZE))
    if record["label"] is None:
        return _draw_unknown(image, record["score"])
    frame = Detection(label=record["label"], score=record["score"], box=[0, 0, *image.size])
    return draw_detections(image, [frame], classes)


def draw_close_up(
    image: Image.Image,
    focus: Sequence[float],
    gt_boxes: Sequence[Sequence[float]],
    predicted_boxes: Sequence[Sequence[float]],
    size: int,
) -> Image.Image:
    """Return a crop around `focus`, which is one of the boxes, resized to fit in `size` pixels."""
    x1, y1, x2, y2 = focus
    radius = max(_CLOSE_UP_RADIUS_RATIO * max(x2 - x1, y2 - y1), _MIN_CLOSE_UP_RADIUS)
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    window = (
        max(0, int(center_x - radius)),
        max(0, int(center_y - radius)),
        min(image.width, int(center_x + radius)),
        min(image.height, int(center_y + radius)),
    )
    drawing = ImageOps.contain(image.crop(window), (size, size))
    canvas = ImageDraw.Draw(drawing)
    scale = drawing.width / (window[2] - window[0])
    for boxes, color in ((gt_boxes, _GROUND_TRUTH_COLOR), (predicted_boxes, _PREDICTION_COLOR)):
        for box in boxes:
            corners = [(value - origin) * scale for value, origin in zip(box, window[:2] * 2, strict=True)]
            canvas.rectangle(corners, outline=color, width=4 if list(box) == list(focus) else 1)
    return drawing


def get_class_color(class_index: int) -> Color:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(class_index * _HUE_STEP % 1, _CLASS_SATURATION, 1))


def encode_drawing(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=_JPEG_QUALITY)
    return content.getvalue()


def save_drawing(image: Image.Image, path: Path) -> None:
    with atomic_write(path) as partial_path:
        partial_path.write_bytes(encode_drawing(image))


def _draw_unknown(image: Image.Image, score: float) -> Image.Image:
    """A wide frame of yellow and black hazard stripes, so that the warning does not rely on color alone."""
    frame_width = 3 * _compute_line_width(image)
    drawing = Image.new("RGB", image.size, WARNING_COLOR)
    canvas = ImageDraw.Draw(drawing)
    for x in range(0, image.width + image.height, 4 * frame_width):
        canvas.line((x + frame_width, -frame_width, x - image.height, image.height), "black", frame_width)
    if min(image.size) > 2 * frame_width:
        drawing.paste(ImageOps.crop(image, frame_width), (frame_width, frame_width))
    _draw_caption(drawing, (0, 0), ["unknown class", f"{score:.2f}"], (0, 0, 0), WARNING_COLOR)
    return drawing


def _draw_caption(
    drawing: Image.Image, corner: tuple[float, float], words: Sequence[str], fill: Color, text_color: Color | str
) -> None:
    """Draw `words` above `corner`, or below it at the image's top edge."""
    masks = [_render_word(word, _compute_font_size(drawing)) for word in words]
    width = _TEXT_PADDING + sum(mask.width for mask in masks)
    height = masks[0].height
    x, y = map(int, corner)
    left = max(0, min(x, drawing.width - width))
    top = y - height if y >= height else y
    drawing.paste(fill, (left, top, left + width, top + height))
    left += _TEXT_PADDING
    for mask in masks:
        drawing.paste(text_color, (left, top), mask)
        left += mask.width


@lru_cache(_CACHED_WORD_COUNT)
def _render_word(word: str, font_size: int) -> Image.Image:
    """Return the mask of `word` and a space. Rendering takes far longer than pasting, and a video repeats its words."""
    text, font = _select_font(" ".join(word.split()), font_size)
    mask = Image.new("L", (math.ceil(font.getlength(f"{text} ")), math.ceil(font_size * _LINE_SPACING)))
    ImageDraw.Draw(mask).text((0, 0), text, fill=255, font=font)
    return mask


def _compute_font_size(image: Image.Image) -> int:
    return max(_MIN_FONT_SIZE, max(image.size) // _FONT_SIZE_DIVISOR)


def _compute_line_width(image: Image.Image) -> int:
    return max(2, _compute_font_size(image) // 6)


_load_default_font = cache(ImageFont.load_default)


def _select_font(name: str, size: int) -> tuple[str, Font]:
    """Return `name` and the first font that has all its glyphs. Without such a font, `name` is escaped to ASCII."""
    for file_name in () if name.isascii() else _FALLBACK_FONTS:
        try:
            font = ImageFont.truetype(file_name, size)
        except OSError:
            continue
        missing_glyph = bytes(font.getmask("\U0010ffff"))
        if all(bytes(font.getmask(character)) != missing_glyph for character in name.replace(" ", "")):
            return name, font
    return name.encode("ascii", "backslashreplace").decode(), _load_default_font(size)
