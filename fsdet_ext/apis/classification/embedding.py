"""Embeds image files in batches."""

from collections.abc import Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

import torch
from mmengine.dataset import Compose
from torch import Tensor

from fsdet_ext.batching import map_ahead
from fsdet_ext.datasets.episodic_dataset import apply_pipeline
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.engine.batching import get_default_batch_size, stack_on_device
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.visualization.progress import track_progress

_PREFETCHED_BATCHES = 2
_MIN_BATCH_SIZE = 8  # a classifier's inputs are small, so batching pays on a CPU too


def choose_batch_size(device: torch.device) -> int:
    return max(_MIN_BATCH_SIZE, get_default_batch_size(device))


@torch.no_grad()
def embed_files(
    model: FewShotClassifier,
    pipeline: Compose,
    paths: Sequence[Path],
    intensity: IntensityMapping | None,
    batch_size: int,
) -> Tensor:
    """Return one feature per path, on the model's device. Worker threads decode and resize ahead of the model."""

    def load_input(path: Path) -> Tensor:
        return apply_pipeline(pipeline, {"img_path": path, "intensity": intensity})

    with closing(map_ahead(load_input, paths, _PREFETCHED_BATCHES * batch_size)) as inputs:
        tracked_inputs = track_progress(inputs, "Embedding the images", len(paths))
        batches = batched(tracked_inputs, batch_size)
        return torch.cat([model.embed_batch(stack_on_device(batch, model.device)) for batch in batches])
