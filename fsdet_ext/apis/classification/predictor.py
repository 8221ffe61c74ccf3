"""A loaded classifier."""

from collections.abc import Sequence
from pathlib import Path

import torch
from mmpretrain.registry import MODELS
from PIL import Image
from torch import Tensor

from fsdet_ext.apis.classification.embedding import choose_batch_size, embed_files
from fsdet_ext.apis.torch_predictor import COMPONENT_PACKAGES, TorchPredictor
from fsdet_ext.batching import map_ahead
from fsdet_ext.datasets.episodic_dataset import apply_pipeline
from fsdet_ext.engine.batching import stack_on_device
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.visualization.draw import Classification

_PACKAGE_COMPONENTS = [
    name for name, cls in MODELS.module_dict.items() if cls.__module__.startswith(COMPONENT_PACKAGES)
]
_TRANSFORMS = "LoadImage", "LoadImageFromFile", "ToSquare", "PackInputs"
COMPONENTS = frozenset({*_PACKAGE_COMPONENTS, *_TRANSFORMS, "ImgDataPreprocessor", "ResNet", "BN"})


class Classifier(TorchPredictor[Classification]):
    """An image's result is its label and score. The label is None for the unknown class."""

    task = "classification"
    scope = "mmpretrain"
    components = COMPONENTS
    model: FewShotClassifier

    def _get_default_batch_size(self) -> int:
        return choose_batch_size(self.device)

    def _prepare_model(self) -> None:
        if not self.classes or self.model.supports.labels.unique().tolist() != list(range(len(self.classes))):
            raise ValueError("the class names do not match the support labels")
        self.model.set_precision(self.precision, self.accelerate)
        self.model.adapt_to_supports()

    @torch.no_grad()
    def _predict_batch(self, images: Sequence[Image.Image], score_threshold: float | None) -> list[Classification]:
        def transform_image(image: Image.Image) -> Tensor:
            return apply_pipeline(self.pipeline, {"image": image})

        inputs = list(map_ahead(transform_image, images, self.get_prefetch_count(images)))
        features = self.model.embed_batch(stack_on_device(inputs, self.device))
        threshold = self.score_threshold if score_threshold is None else score_threshold
        return [
            Classification(label=label if score >= threshold else None, score=round(score, 4))
            for label, score in self.classify_features(features)
        ]

    def classify_files(self, paths: Sequence[Path]) -> list[tuple[str, float]]:
        """Return each image's top class and its score, without applying the threshold."""
        return self.classify_features(self.embed_files(paths))

    def embed_files(self, paths: Sequence[Path]) -> Tensor:
        return embed_files(self.model, self.pipeline, paths, self.intensity, self.batch_size)

    @torch.no_grad()
    def classify_features(self, features: Tensor) -> list[tuple[str, float]]:
        """Return each feature's top class and its score, without applying the threshold."""
        scores, labels = self.model.score_features(features).cpu().max(1)
        return [(self.classes[label], score) for label, score in zip(labels.tolist(), scores.tolist(), strict=True)]
