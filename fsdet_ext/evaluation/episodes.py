"""Episodic evaluation: each image is embedded once, and episodes run on the features in batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine import dist
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from fsdet_ext.datasets.episodes import Episodes, IntArray
from fsdet_ext.evaluation.rates import Z_95
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.models.cls_heads.base import FewShotHead
from fsdet_ext.visualization.progress import track_progress

_CPU_BATCH_ELEMENTS = 1 << 22  # gathered feature values per batch of episodes; more would not fit a CPU's cache
_LARGE_BATCH_ELEMENTS = 1 << 26  # where the overhead per operation dominates: on CUDA, and in iterative heads


@torch.no_grad()
def embed_dataset(model: FewShotClassifier, loader: DataLoader[Any], description: str | None = None) -> Tensor:
    """Return the features in the dataset's order, on every rank. `loader` must use mmengine's `DefaultSampler`."""
    batches = track_progress(loader, description) if description else loader
    rank_features = torch.cat([model.embed_batch(batch["inputs"]) for batch in batches])
    return torch.stack(dist.all_gather(rank_features), 1).flatten(0, 1)[: len(loader.dataset)]  # type: ignore[arg-type]


@torch.no_grad()
def run_episodes(head: FewShotHead[Any], features: Tensor, episodes: Episodes) -> IntArray:
    """Return each query's predicted way as (episodes, ways, queries). The ranks split the episodes, and gather them."""
    rank, world_size = dist.get_dist_info()
    rank_episodes = episodes[len(episodes) * rank // world_size : len(episodes) * (rank + 1) // world_size]
    _, way, shot = episodes.support.shape
    targets = torch.eye(way, device=features.device).repeat_interleave(shot, 0)
    support_indices = torch.tensor(rank_episodes.support, device=features.device).flatten(1)
    query_indices = torch.tensor(rank_episodes.query, device=features.device).flatten(1)
    episode_elements = (support_indices.shape[1] + query_indices.shape[1]) * features[0].numel()
    max_elements = _LARGE_BATCH_ELEMENTS if features.is_cuda or head.adapts_iteratively else _CPU_BATCH_ELEMENTS
    batch_size = max(1, max_elements // episode_elements)

    def gather_features(indices: Tensor) -> Tensor:
        return features.index_select(0, indices.flatten()).unflatten(0, indices.shape)

    predictions = torch.empty_like(query_indices)
    for start in range(0, len(rank_episodes), batch_size):
        rows = slice(start, start + batch_size)
        adapted = head.adapt(gather_features(support_indices[rows]), targets)
        predictions[rows] = head.score(adapted, gather_features(query_indices[rows])).argmax(2)
    return np.concatenate(dist.all_gather_object(predictions.cpu().numpy())).reshape(episodes.query.shape)


def score_episodes(
    episodes: Episodes, predictions: IntArray, labels: IntArray, classes: Sequence[str], novel: Sequence[str]
) -> dict[str, Any]:
    """Return the accuracies in percent, and the confusion matrix.

    `predictions` is the result of `run_episodes`, and `labels` is each image's index into `classes`.
    """
    episode_labels = labels[episodes.support[:, :, 0]]  # (episodes, ways)
    predicted_labels = episode_labels[np.arange(len(episodes))[:, None, None], predictions]
    accuracies = (predicted_labels == episode_labels[:, :, None]).mean(2)
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusion, (episode_labels[:, :, None], predicted_labels), 1)
    is_novel = np.isin(classes, novel)[episode_labels]
    masks = {"base": ~is_novel, "novel": is_novel, "overall": np.ones_like(is_novel)}
    return {
        **{name: _average_episodes(accuracies, mask) for name, mask in masks.items()},
        "per_class": {
            name: _average_episodes(accuracies, episode_labels == label) for label, name in enumerate(classes)
        },
        "confusion": confusion.tolist(),
    }


def _average_episodes(accuracies: NDArray[np.float64], mask: NDArray[np.bool_]) -> dict[str, float | None]:
    """Return the mean over the episodes that have a way in `mask`, and the half-width of its 95% interval."""
    way_counts = mask.sum(1)
    means = 100 * (accuracies * mask).sum(1)[way_counts > 0] / way_counts[way_counts > 0]
    return {
        "accuracy": float(means.mean()) if len(means) else None,
        "ci95": float(Z_95 * means.std(ddof=1) / len(means) ** 0.5) if len(means) > 1 else None,
    }
