"""Encodes images outside a data loader, through the frozen detector's test pipeline."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import DefaultScope
from PIL import Image
from torch import Tensor

from fsdet_ext.batching import map_ahead
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector

_DEFAULT_BATCH_SIZES = {"cpu": 2, "cuda": 32}


class EncodedImage(NamedTuple):
    features: Tensor  # (rows, columns, channels), on the detector's device
    pixels: Tensor  # the pixel branches' input, on the CPU; empty without those


def encode_images[Item](
    detector: FrozenDetector, items: Iterable[Item], load: Callable[[Item], Image.Image], batch_size: int | None = None
) -> Iterator[tuple[Item, EncodedImage]]:
    """Yield each item with the encoding of its RGB image. Threads call `load` and resize."""
    _, *steps = detector.get_test_pipeline()  # without the loading step
    with DefaultScope.overwrite_default_scope("mmdet"):
        pipeline = Compose(steps)

    def preprocess(item: Item) -> tuple[Item, dict[str, Any]]:
        return item, pipeline({"img": np.asarray(load(item))[:, :, ::-1]})

    batch_size = batch_size or _DEFAULT_BATCH_SIZES.get(detector.backbone.mean.device.type, 1)
    with closing(map_ahead(preprocess, items, batch_size)) as preprocessed:
        for batch in batched(preprocessed, batch_size):
            with torch.no_grad():
                data = detector.data_preprocessor(pseudo_collate([packed for _, packed in batch]))
                features = detector.extract_feat(data["inputs"], data["data_samples"])
            for (item, packed), image_features in zip(batch, features, strict=True):
                yield item, EncodedImage(image_features, torch.as_tensor(packed["data_samples"].get("pixels", ())))
