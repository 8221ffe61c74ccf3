"""A classifier as traceable tensor code from an image to its label and score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmpretrain.datasets import PackInputs
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.classification.predictor import Classifier
from fsdet_ext.datasets.episodic_dataset import ToSquare
from fsdet_ext.datasets.transforms.loading import LoadImage
from fsdet_ext.deploy import agreement
from fsdet_ext.deploy.onnx_export import ExportSpec
from fsdet_ext.deploy.preprocessing import resize_image, to_grayscale
from fsdet_ext.errors import FsdetError

_UNKNOWN_LABEL = -1


def build_export_spec(predictor: Classifier) -> ExportSpec:
    """The outputs are `label`, which is -1 for the unknown class, and `score`."""
    transforms = [step for step in predictor.pipeline.transforms if not isinstance(step, LoadImage | PackInputs)]
    if len(transforms) != 1 or not isinstance(transforms[0], ToSquare):
        names = [type(transform).__name__ for transform in transforms]
        raise FsdetError(f"Export needs ToSquare as the only image transform of the test pipeline, not {names}.")
    square = transforms[0]
    model = predictor.model
    preprocessor = model.data_preprocessor

    def compute_unpadded_shape(shape: Tensor) -> Tensor:
        # In this order, since OpenVINO 2026.5 miscomputes a constant divided by `shape.max()`.
        return (shape.double() * square.size / shape.max().double()).round().clamp(min=1).long()

    def preprocess(image: Tensor, *unpadded_shape: int) -> Tensor:
        image = image.float()
        if square.grayscale:
            image = to_grayscale(image).expand(-1, -1, 3)
        if square.mode == "pad":
            height, width = unpadded_shape
            image = _pad_to_square(resize_image(image, height, width), square.size)
        else:
            image = resize_image(image, square.size, square.size, crop=square.mode == "crop")
        inputs = image.permute(2, 0, 1)[None]
        if not preprocessor._channel_conversion:
            inputs = inputs.flip(1)
        if preprocessor._enable_normalize:
            inputs = (inputs - preprocessor.mean) / preprocessor.std
        return inputs

    def postprocess(image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, ...]:
        scores, labels = model.score_features(features[0]).max(1)
        return torch.where(scores[0] >= predictor.score_threshold, labels[0], _UNKNOWN_LABEL), scores[0], labels[0]

    compute_sizes = compute_unpadded_shape if square.mode == "pad" else None
    return ExportSpec(
        model, preprocess, lambda inputs: [model.embed(inputs)], postprocess, ("label", "score"), compute_sizes
    )


def _pad_to_square(image: Tensor, size: int) -> Tensor:
    """Center (height, width, 3) on its mean color, as `ImageOps.pad` does."""
    pad_height, pad_width = (size - length for length in image.shape[:2])
    top, left = ((padding + padding // 2 % 2) // 2 for padding in (pad_height, pad_width))  # half, rounded to even
    mean = image.flatten(0, 1).mean(0).round()
    return F.pad(image - mean, (0, 0, left, pad_width - left, top, pad_height - top)) + mean


def compute_reference(predictor: Classifier, images: Sequence[Image.Image]) -> list[tuple[int, float]]:
    """Return each image's label index and score."""
    return [
        (_UNKNOWN_LABEL if result["label"] is None else predictor.classes.index(result["label"]), result["score"])
        for result in predictor.predict(images)
    ]


def measure_agreement(
    reference: Sequence[tuple[int, float]], outputs: Sequence[Sequence[NDArray[Any]]]
) -> dict[str, float]:
    label_errors, score_errors = np.abs(np.array(reference) - np.array(outputs)).T
    return {
        agreement.SAME_LABEL: 100 * float(np.mean(label_errors == 0)),
        agreement.SCORE_ERROR: float(score_errors.mean()),
    }
