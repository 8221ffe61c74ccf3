"""`--show-dir` for a classifier: the confusion matrix, t-SNE, Grad-CAM and the learned weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.datasets.episodes import Episodes
from fsdet_ext.datasets.episodic_dataset import ImageListDataset
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.visualization import class_plots

_TSNE_CLASS_COUNT = 20
_TSNE_IMAGES_PER_CLASS = 100
_GRAD_CAM_QUERY_COUNT = 3  # per class


def save_visualizations(
    directory: Path,
    model: FewShotClassifier,
    dataset: ImageListDataset,
    features: Tensor,
    episodes: Episodes,
    metrics: Mapping[str, Any],
) -> None:
    classes = dataset.metainfo["classes"]
    class_plots.plot_confusion(directory / "confusion.png", metrics["confusion"], classes)
    tsne_labels = subsample_evenly(range(len(classes)), _TSNE_CLASS_COUNT)
    indices = np.concatenate(
        [np.flatnonzero(dataset.labels == label)[:_TSNE_IMAGES_PER_CLASS] for label in tsne_labels]
    )
    class_plots.plot_tsne(
        directory / "tsne.png",
        features[indices.tolist()].flatten(1).cpu().numpy(),
        [classes[label] for label in dataset.labels[indices]],
        metrics["protocol"]["novel_classes"],
    )
    if metrics["learned"]:
        class_plots.plot_weights(directory / "learned_weights.png", metrics["learned"])
    _save_grad_cam(directory / "grad_cam.png", model, dataset, features, episodes)


def _save_grad_cam(
    path: Path, model: FewShotClassifier, dataset: ImageListDataset, features: Tensor, episodes: Episodes
) -> None:
    """Plot queries of the first episode, one column per class."""
    support_indices = episodes.support[0]
    way, shot = support_indices.shape
    query_indices = episodes.query[0, :, :_GRAD_CAM_QUERY_COUNT].T.ravel().tolist()
    images = torch.stack([dataset[index]["inputs"] for index in query_indices])
    targets = torch.eye(way, device=features.device).repeat_interleave(shot, 0)
    with torch.no_grad():
        adapted = model.head.adapt(features[None, support_indices.ravel().tolist()], targets)
    heatmaps, predictions = compute_grad_cam(model, model.data_preprocessor({"inputs": images})["inputs"], adapted)
    if heatmaps[0].numel() == 1:  # a backbone that returns one vector has no spatial map
        return
    names = [dataset.metainfo["classes"][label] for label in dataset.labels[support_indices[:, 0]]]
    rgb_images = map(Image.fromarray, images.flip(1).permute(0, 2, 3, 1).numpy())
    panels = [
        class_plots.HeatmapPanel(image, heatmap, names[index % way], names[prediction])
        for index, (image, heatmap, prediction) in enumerate(
            zip(rgb_images, heatmaps.cpu().numpy(), predictions.tolist(), strict=True)
        )
    ]
    class_plots.plot_heatmaps(path, panels, way)


def compute_grad_cam(model: FewShotClassifier, inputs: Tensor, adapted: object) -> tuple[Tensor, Tensor]:
    """Return Grad-CAM (Selvaraju et al., 2017) as (images, height, width) from 0 to 1, and the predicted ways.

    The target is the top logit minus the mean logit. A negated distance alone would be highest on empty regions.
    """
    with torch.no_grad():
        maps = model.extract_feature_maps(inputs)
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no gradient in eval mode
        logits = model.head.score(adapted, model.pool_features(maps.requires_grad_())[None])[0]
        (gradient,) = torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), maps)
    heatmaps = F.relu((gradient.mean((2, 3), keepdim=True) * maps.detach()).sum(1))
    return heatmaps / heatmaps.amax((1, 2), keepdim=True).clamp(min=1e-12), logits.argmax(1)
