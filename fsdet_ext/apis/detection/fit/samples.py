"""A user's images as `fit` trains on them and stores them: downscaled to a working size, and tiled if necessary."""

import io
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.engine.model_file import StoredExample, StoredModel
from fsdet_ext.engine.tensor_store import TensorLoader, TensorStore
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import hash_file
from fsdet_ext.structures import tiling
from fsdet_ext.structures.annotations import Box, ImageRecord
from fsdet_ext.structures.grid import MAX_PATCHES

BACKGROUND_LABEL = ""  # the label of a box that is known to hold no object
WHOLE_IMAGE_PATCH_COUNT = 4200  # 1333 x 800 pixels
_PIXELS_PER_PATCH = 16  # on each axis, in a stored sample
_MAX_STORED_PIXELS = 4 * _PIXELS_PER_PATCH**2 * MAX_PATCHES
_ZOOM_RESERVE = 1.4
_MAX_WHOLE_EXAMPLES = 160
# Most tiles of a large image are empty and alike, and encoding all of them would take hours.
_MAX_EMPTY_TILES = 4  # per image without objects
_MAX_EMPTY_TILES_BESIDE_OBJECTS = 1
_MIN_VISIBLE_FRACTION = 0.4  # of a box, for it to count in a window
_JPEG_KEY = "stored_jpeg"  # in `Image.info`, so that an image is compressed only once


class StoredImage(NamedTuple):
    """An image in a `TensorStore`."""

    size: tuple[int, int]
    load: TensorLoader


@dataclass(frozen=True)
class Sample:
    content: Image.Image | StoredImage
    boxes: tuple[Box, ...]
    source: str  # the hash of the file that it is cut from
    weight: float = 1.0  # the number of such windows that it represents
    partial: bool = False  # it may hold unlabeled objects, so unlabeled regions are not trained as background
    held_out: bool = False  # the model has not trained on it

    @property
    def size(self) -> tuple[int, int]:
        return self.content.size

    @property
    def image(self) -> Image.Image:
        return self.content if isinstance(self.content, Image.Image) else Image.fromarray(self.content.load().numpy())

    def to_record(self, classes: Collection[str] | None = None) -> ImageRecord:
        """Return the sample's size and its boxes: those of `classes`, by default all."""
        boxes = tuple(box for box in self.boxes if classes is None or box.label in classes)
        return ImageRecord(self.source, *self.size, boxes)


class _Crop(NamedTuple):
    record: ImageRecord
    window: tiling.Window
    boxes: tuple[Box, ...]  # in the window's pixels
    weight: float = 1.0


def cut_all_samples(
    records: Sequence[ImageRecord],
    patch_count: int,
    tile_size: int,
    partial: bool,
    intensity: IntensityMapping | None,
    store: TensorStore,
) -> list[Sample]:
    """Return samples that show every box, and some of every image's empty tiles. `store` holds their images."""
    rng = np.random.default_rng(0)
    selected = []
    for record in records:
        crops = list(_plan_crops(record, tile_size))
        negatives = [crop for crop in crops if _is_negative(crop, partial)]
        selected += [crop for crop in crops if crop.boxes]
        selected += _draw_negatives(
            negatives, _MAX_EMPTY_TILES_BESIDE_OBJECTS if record.boxes else _MAX_EMPTY_TILES, rng
        )
    return [store_image(sample, store) for sample in _read_crops(selected, patch_count, intensity)]


def store_image(sample: Sample, store: TensorStore) -> Sample:
    return replace(sample, content=StoredImage(sample.size, store.add(torch.from_numpy(np.array(sample.image)))))


def cut_samples(
    records: Sequence[ImageRecord],
    patch_count: int,
    tile_size: int,
    max_count: int,
    partial: bool,
    intensity: IntensityMapping | None = None,
) -> list[Sample]:
    """Return up to `max_count` samples, balanced by class."""
    crops = [crop for record in records for crop in _plan_crops(record, tile_size)]
    positives = select_balanced([crop for crop in crops if crop.boxes], lambda crop: crop.boxes, max_count)
    negatives = [crop for crop in crops if _is_negative(crop, partial)]
    # Negatives get a quarter of the samples, and more if there is room, but not many more than the positives.
    negative_limit = max(max_count // 4, min(max_count - len(positives), len(positives) + max_count // 8))
    negatives = _draw_negatives(negatives, negative_limit, np.random.default_rng(0))
    positives = positives[: max_count - len(negatives)]
    return list(_read_crops([*positives, *negatives], patch_count, intensity))


def _is_negative(crop: _Crop, partial: bool) -> bool:
    """With `partial` labels, no window of a labeled image is a negative."""
    return not crop.boxes and not (partial and crop.record.boxes)


def _draw_negatives(negatives: Sequence[_Crop], max_count: int, rng: np.random.Generator) -> list[_Crop]:
    indices = rng.permutation(len(negatives))[:max_count].tolist()
    return [negatives[index]._replace(weight=len(negatives) / len(indices)) for index in indices]


def _read_crops(crops: Iterable[_Crop], patch_count: int, intensity: IntensityMapping | None) -> Iterator[Sample]:
    crops_by_record = defaultdict(list)
    for crop in crops:
        crops_by_record[crop.record].append(crop)
    for record in sorted(crops_by_record, key=lambda record: record.path):
        image = read_image(Path(record.path), (record.width, record.height), intensity)
        source = hash_file(Path(record.path))
        for _, window, boxes, weight in crops_by_record[record]:
            yield downscale_sample(Sample(image.crop(window.box), boxes, source, weight), patch_count)


def get_working_patch_count(detector: object) -> int:
    """Return the `patch_count` at which samples keep the resolution that `detector` uses."""
    if hasattr(detector, "image_size"):
        return get_patch_count(detector.image_size)
    patch_count = getattr(getattr(detector, "backbone", None), "patches", WHOLE_IMAGE_PATCH_COUNT)
    return max(patch_count, math.ceil(getattr(detector, "pixel_size", 0) / _PIXELS_PER_PATCH) ** 2)


def get_patch_count(image_size: int) -> int:
    """Return the working patch count of a real-time detector, whose training zooms into its samples."""
    return math.ceil(_ZOOM_RESERVE * image_size / _PIXELS_PER_PATCH) ** 2


def limit_samples(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Return up to `max_count` samples, in order and balanced by class. Negatives get a quarter, or what is left."""
    positives = [sample for sample in samples if sample.boxes]
    negatives = [sample for sample in samples if not sample.boxes]
    negatives = negatives[::-1][: max(max_count // 4, max_count - len(positives))]
    selected = set(
        map(id, [*select_balanced(positives, lambda sample: sample.boxes, max_count - len(negatives)), *negatives])
    )
    return [sample for sample in samples if id(sample) in selected]


def select_examples(records: Sequence[ImageRecord]) -> list[Sample]:
    """Return a bounded selection of whole images, for a model that has no working size."""
    return cut_samples(records, WHOLE_IMAGE_PATCH_COUNT, 0, _MAX_WHOLE_EXAMPLES, partial=False)


def select_balanced[Item](
    items: Sequence[Item], get_boxes: Callable[[Item], Iterable[Box]], max_count: int
) -> list[Item]:
    """Return up to `max_count` items with boxes, each chosen for the class that is rarest among the earlier ones."""
    queues = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(items)).tolist():
        for label in dict.fromkeys(box.label for box in get_boxes(items[index])):
            queues[label].append(index)
    selected: dict[int, Item] = {}
    item_counts: Counter[str] = Counter()
    while len(selected) < max_count and any(queues.values()):
        rarest_label = min((label for label, queue in queues.items() if queue), key=item_counts.__getitem__)
        index = queues[rarest_label].pop()
        if index not in selected:
            selected[index] = items[index]
            item_counts.update({box.label for box in get_boxes(items[index])})
    return list(selected.values())


def _plan_crops(record: ImageRecord, tile_size: int) -> Iterator[_Crop]:
    """Yield windows that together show each box whole, and those that show no box or crowd region at all."""
    image_size = record.width, record.height
    boxes = tuple(dict.fromkeys(box for box in record.boxes if not box.crowd))
    uncovered = set(boxes)
    for window in tiling.plan_windows(image_size, tile_size):
        in_scale = {box for box in record.boxes if _get_long_size(box) >= window.min_box_size}
        cropped = {box: crop_box(box, window.box) for box in boxes if box in in_scale}
        visible = {box: cropped_box for box, cropped_box in cropped.items() if cropped_box}
        bounds = window.get_inner_bounds(image_size)
        untruncated = {box for box in visible if min(np.subtract(box.xyxy, bounds) * (1, 1, -1, -1)) > 0}
        is_empty = not any(crop_box(box, window.box, 0) for box in in_scale)
        if untruncated & uncovered or is_empty:
            uncovered -= untruncated
            yield _Crop(record, window, tuple(visible.values()))


def _get_long_size(box: Box) -> float:
    x1, y1, x2, y2 = box.xyxy
    return max(x2 - x1, y2 - y1)


def crop_box(box: Box, window: Sequence[float], min_visible_fraction: float = _MIN_VISIBLE_FRACTION) -> Box | None:
    """Return the box in the window's pixels, or None if no more than `min_visible_fraction` of it lies there."""
    x1, y1, x2, y2 = box.xyxy
    left, top, right, bottom = window
    xyxy = max(x1, left) - left, max(y1, top) - top, min(x2, right) - left, min(y2, bottom) - top
    visible_area = max(0, xyxy[2] - xyxy[0]) * max(0, xyxy[3] - xyxy[1])
    return replace(box, xyxy=xyxy, area=None) if visible_area > min_visible_fraction * (x2 - x1) * (y2 - y1) else None


def resize_sample(sample: Sample, size: tuple[int, int]) -> Sample:
    scales = np.tile(np.divide(size, sample.size), 2)
    boxes = tuple(replace(box, xyxy=tuple((box.xyxy * scales).tolist())) for box in sample.boxes)
    return replace(sample, content=sample.image.resize(size, Image.Resampling.BICUBIC), boxes=boxes)


def downscale_sample(sample: Sample, patch_count: int) -> Sample:
    width, height = sample.size
    scale = _PIXELS_PER_PATCH * math.sqrt(patch_count / (width * height))
    if scale >= 1:
        return sample
    return resize_sample(sample, (max(1, round(width * scale)), max(1, round(height * scale))))


def attach_examples(model: StoredModel, samples: Sequence[Sample], max_count: int | None = None) -> StoredModel:
    """Return the model with up to `max_count` of `samples` as its examples. It records the sources of all."""
    if not samples:
        return model
    run = model.info["run"].copy()
    run["sources"] = sorted({*run.get("sources", ()), *(sample.source for sample in samples)})
    examples = limit_samples(samples, max_count or len(samples))
    return StoredModel(model.state, {**model.info, "run": run}, list(map(_encode_example, examples)))


def decode_examples(model: StoredModel) -> list[Sample]:
    try:
        return list(map(_decode_example, model.examples))
    except (Image.DecompressionBombError, KeyError, OSError, TypeError, ValueError) as error:
        raise FsdetError(f"The model's stored examples are corrupt ({error!r}). Fit it again.") from error


def _encode_example(sample: Sample) -> StoredExample:
    image = sample.image
    jpeg = image.info.get(_JPEG_KEY)
    if jpeg is None:
        buffer = io.BytesIO()
        Image.fromarray(np.asarray(image)).save(buffer, "JPEG", quality=95, subsampling=0)  # without metadata
        jpeg = buffer.getvalue()
    boxes = [{"label": box.label, "box": [round(value, 2) for value in box.xyxy]} for box in sample.boxes]
    annotation = {"source": sample.source, "weight": sample.weight, "boxes": boxes, "partial": sample.partial}
    return StoredExample(jpeg, annotation | ({"held_out": True} if sample.held_out else {}))


def _decode_example(example: StoredExample) -> Sample:
    with Image.open(io.BytesIO(example.jpeg), formats=["JPEG"]) as encoded:
        if encoded.width * encoded.height > _MAX_STORED_PIXELS:
            raise ValueError(f"an image has over {_MAX_STORED_PIXELS} pixels")
        image = encoded.convert("RGB")
    image.info[_JPEG_KEY] = example.jpeg
    annotation = example.annotation
    boxes = tuple(Box(str(box["label"]), tuple(map(float, box["box"]))) for box in annotation["boxes"])
    if not all(len(box.xyxy) == 4 and all(map(math.isfinite, box.xyxy)) for box in boxes):
        raise ValueError("a box is not four finite numbers")
    flags = {name: bool(annotation.get(name)) for name in ("partial", "held_out")}
    return Sample(image, boxes, str(annotation["source"]), float(annotation["weight"]), **flags)
