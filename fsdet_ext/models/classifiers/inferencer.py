"""Makes mmpretrain's `ImageClassificationInferencer` read a `FewShotClassifier`'s inputs as `fsdet predict` does.

The inferencer decodes with OpenCV before the pipeline runs, which truncates 16-bit samples and drops transparency.
It has no extension point for that, so its `preprocess` is wrapped. Every other model gets the original method.
"""

from collections.abc import Iterable, Iterator
from functools import wraps
from itertools import batched
from os import PathLike
from typing import Any

import mmcv
import numpy as np
import torch
from mmpretrain.apis import ImageClassificationInferencer

from fsdet_ext.datasets.episodic_dataset import apply_pipeline
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier

type InferencerInput = str | PathLike[str] | np.ndarray

_original_preprocess = ImageClassificationInferencer.preprocess


@wraps(_original_preprocess)
def _preprocess(
    inferencer: ImageClassificationInferencer, inputs: Iterable[InferencerInput], batch_size: int = 1
) -> Iterator[dict[str, Any]]:
    if not isinstance(inferencer.model, FewShotClassifier):
        yield from _original_preprocess(inferencer, inputs, batch_size)
        return
    stored_intensity = getattr(inferencer.model, "_dataset_meta", {}).get("intensity")
    intensity = IntensityMapping.from_json(stored_intensity) if stored_intensity else None

    def load_input(source: InferencerInput) -> torch.Tensor:
        is_local_file = not isinstance(source, np.ndarray) and "://" not in str(source)
        results = {"img_path": source} if is_local_file else {"img": mmcv.imread(source)}
        return apply_pipeline(inferencer.pipeline, {**results, "intensity": intensity})

    for sources in batched(inputs, batch_size):
        yield {"inputs": torch.stack(list(map(load_input, sources)))}


ImageClassificationInferencer.preprocess = _preprocess
