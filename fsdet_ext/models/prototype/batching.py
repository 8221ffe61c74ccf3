"""Splits images into the batches that the frozen detector runs: one grid shape each, and of bounded memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from fsdet_ext.models.prototype.head import PrototypeHead, predict_with_heads
from fsdet_ext.structures import grid

# A CPU is fastest while one batch's activations fit its cache. On a GPU, the limit bounds the memory.
_MAX_CPU_PATCHES = 1024
_MAX_GPU_PATCHES = 32_768
_REFERENCE_CLASS_COUNT = 20  # a head's memory grows with its classes


def iterate_batches(
    shapes: Sequence[grid.Shape], device: torch.device, num_classes: int = 1
) -> Iterator[Sequence[int]]:
    """Yield the indices of each batch, given the grid shape of each image."""
    indices_by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        indices_by_shape[tuple(shape)].append(index)
    max_patches = _MAX_CPU_PATCHES if device.type == "cpu" else _MAX_GPU_PATCHES
    max_patches = max_patches * _REFERENCE_CLASS_COUNT // max(num_classes, _REFERENCE_CLASS_COUNT)
    for (rows, columns), indices in indices_by_shape.items():
        yield from batched(indices, max(1, max_patches // (rows * columns)))


@torch.no_grad()
def detect_in_features(
    heads: Sequence[PrototypeHead], features: Sequence[Tensor], image_shapes: Sequence[grid.Shape]
) -> list[InstanceData]:
    """Return each image's detections by descending score, in the pixels of its (height, width) in `image_shapes`."""
    if not features:
        return []
    results = {}
    num_classes = max(head.num_classes for head in heads)
    for indices in iterate_batches([x.shape[:2] for x in features], features[0].device, num_classes):
        batch = torch.stack([features[index] for index in indices])
        image_indices, bboxes, scores, labels = predict_with_heads(heads, batch)
        extents = torch.tensor([image_shapes[index][::-1] for index in indices]).to(bboxes, non_blocking=True)
        bboxes = grid.scale_to_extent(bboxes, batch.shape[1:3], extents[image_indices])
        order = scores.argsort(descending=True, stable=True)
        order = order[image_indices[order].argsort(stable=True)]
        counts = (image_indices == torch.arange(len(indices), device=batch.device)[:, None]).sum(1).tolist()
        columns = (values[order].split(counts) for values in (bboxes, scores, labels))
        for index, image_bboxes, image_scores, image_labels in zip(indices, *columns, strict=True):
            results[index] = InstanceData(bboxes=image_bboxes, scores=image_scores, labels=image_labels)
    return [results[index] for index in range(len(features))]
