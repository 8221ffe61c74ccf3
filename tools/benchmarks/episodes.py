"""2,000 5-way 5-shot episodes with 15 queries per class, on Tiny ImageNet's novel classes, under ResNet-18."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from easyfsl.methods import PrototypicalNetworks
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.datasets.class_directories import list_paths
from fsdet_ext.datasets.class_layouts import read_layout
from fsdet_ext.datasets.episodes import Episodes, EpisodeSampler
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.evaluation.episodes import run_episodes
from fsdet_ext.files import get_cache_directory
from fsdet_ext.models.backbones.timm_backbones import TimmNetwork
from fsdet_ext.models.cls_heads.centre_tuning import CentreTuningHead
from fsdet_ext.models.cls_heads.protonet import ProtoNetHead

from .common import Row, Setup, check_difference, time_alternately

_EPISODE_COUNT = 2000
_SLOW_BASELINE_EPISODE_COUNT = 10  # its time is extrapolated from these
_WAY = 5
_SHOT = 5
_QUERIES_PER_CLASS = 15
_SUPPORT_LABELS = torch.arange(_WAY).repeat_interleave(_SHOT)
_IMAGE_SIZE = 64
_EMBEDDING_BATCH_SIZE = 100
_CHANNELS = 512
_MAX_DISAGREEMENT = 0.002  # the fraction of predictions that rounding may change

Classifier = Callable[[Tensor, Tensor], Tensor]  # from an episode's supports and queries to its logits
Predictions = NDArray[np.int64]


class _Inputs(NamedTuple):
    embed: Callable[[Tensor], Tensor]
    images: Tensor
    features: Tensor
    episodes: Episodes
    slow_baseline_episodes: Episodes


@cache
@torch.no_grad()
def _prepare_inputs(setup: Setup) -> _Inputs:
    torch.manual_seed(0)
    network = TimmNetwork("resnet18.a1_in1k").eval().to(setup.device)
    if setup.data_root:
        network.init_weights()
        class_sizes, images = _read_tiny_imagenet(setup.data_root / "tiny-imagenet")
    elif setup.is_smoke_test:
        class_sizes, images = _generate_images(_WAY, _SHOT + _QUERIES_PER_CLASS, image_size=16)
    else:
        class_sizes, images = _generate_images(class_count=20, class_size=60, image_size=_IMAGE_SIZE)
    images = images.to(setup.device)

    def embed(inputs: Tensor) -> Tensor:
        return torch.cat([network(batch)[0].mean((2, 3)) for batch in inputs.split(_EMBEDDING_BATCH_SIZE)])

    episode_count = 1 if setup.is_smoke_test else _EPISODE_COUNT
    episodes = EpisodeSampler(class_sizes, _WAY, _SHOT, _QUERIES_PER_CLASS).draw(episode_count, seed=0)
    return _Inputs(embed, images, embed(images), episodes, episodes[:_SLOW_BASELINE_EPISODE_COUNT])


def _read_tiny_imagenet(root: Path) -> tuple[dict[str, int], Tensor]:
    images_by_class = read_layout(root, get_cache_directory()).splits["test"]
    resized = (read_image(path).resize((_IMAGE_SIZE, _IMAGE_SIZE)) for path in list_paths(images_by_class))
    pixels = np.stack(list(map(np.asarray, resized)))
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    return {name: len(paths) for name, paths in images_by_class.items()}, images


def _generate_images(class_count: int, class_size: int, image_size: int) -> tuple[dict[str, int], Tensor]:
    """Return Gaussian noise around one color per class."""
    colors = torch.randn(class_count, 3, 1, 1).repeat_interleave(class_size, 0)
    images = colors + torch.randn(len(colors), 3, image_size, image_size)
    return dict.fromkeys(map(str, range(class_count)), class_size), images


def _run_episodes_sequentially(classify: Classifier, inputs: Tensor, episodes: Episodes) -> Predictions:
    support_indices = torch.tensor(episodes.support, device=inputs.device).flatten(1)
    query_indices = torch.tensor(episodes.query, device=inputs.device).flatten(1)
    pairs = zip(support_indices, query_indices, strict=True)
    return torch.stack([classify(inputs[support], inputs[query]).argmax(1) for support, query in pairs]).cpu().numpy()


def _classify_with_easyfsl(model: PrototypicalNetworks, support: Tensor, query: Tensor) -> Tensor:
    model.process_support_set(support, _SUPPORT_LABELS.to(support.device))
    return model(query)


def _compare(
    run_ours: Callable[[], Predictions], run_baseline: Callable[[], Predictions], description: str, round_count: int
) -> Row:
    ours, baseline = time_alternately({"ours": run_ours, "baseline": run_baseline}, round_count).values()
    episode_count = len(ours.result)
    baseline_count = len(baseline.result)
    disagreement = (ours.result.reshape(episode_count, -1)[:baseline_count] != baseline.result).mean()
    if baseline_count < episode_count:
        description += f"; timed on {baseline_count} episodes and extrapolated"
    return Row(
        ours_s=ours.seconds,
        baseline_s=baseline.seconds * episode_count / baseline_count,
        baseline=description,
        details={"disagreement": check_difference("the fraction of predictions", disagreement, _MAX_DISAGREEMENT)},
    )


def measure_from_features(setup: Setup) -> Row:
    inputs = _prepare_inputs(setup)
    head = ProtoNetHead(channels=_CHANNELS, num_classes=0).to(setup.device)
    classify = partial(_classify_with_easyfsl, PrototypicalNetworks())
    return _compare(
        lambda: run_episodes(head, inputs.features, inputs.episodes),
        lambda: _run_episodes_sequentially(classify, inputs.features, inputs.episodes),
        "easyfsl's PrototypicalNetworks on precomputed features, without its data loader",
        setup.choose_count(cpu=5, cuda=5),
    )


def measure_from_images(setup: Setup) -> Row:
    inputs = _prepare_inputs(setup)
    head = ProtoNetHead(channels=_CHANNELS, num_classes=0).to(setup.device)
    classify = partial(_classify_with_easyfsl, PrototypicalNetworks(inputs.embed))
    return _compare(
        lambda: run_episodes(head, inputs.embed(inputs.images), inputs.episodes),
        lambda: _run_episodes_sequentially(classify, inputs.images, inputs.slow_baseline_episodes),
        "easyfsl's PrototypicalNetworks, embedding every episode",
        setup.choose_count(cpu=3, cuda=3),
    )


def measure_center_tuning(setup: Setup) -> Row:
    inputs = _prepare_inputs(setup)
    head = CentreTuningHead(channels=_CHANNELS, num_classes=0).eval().to(setup.device)
    batches = head.tuning.draw_batches(_WAY * _SHOT)

    def classify(support: Tensor, query: Tensor) -> Tensor:
        labels = _SUPPORT_LABELS.to(support.device)
        centers = tune_step_by_step(support, labels, batches, lambda differences: differences.square().sum(2))
        return -torch.cdist(query, centers)

    return _compare(
        lambda: run_episodes(head, inputs.features, inputs.episodes),
        lambda: _run_episodes_sequentially(classify, inputs.features, inputs.slow_baseline_episodes),
        "torch.optim.SGD on one episode at a time",
        setup.choose_count(cpu=3, cuda=3),
    )


@torch.enable_grad()
def tune_step_by_step(
    support: Tensor, labels: Tensor, batches: list[Tensor], distance: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the class centers by a literal implementation of algorithm 1 of Guo and Zhang (2023)."""
    centers = torch.stack([support[labels == label].mean(0) for label in labels.unique()]).requires_grad_()
    optimizer = torch.optim.SGD([centers], lr=0.1, momentum=0.9, dampening=0.9)
    for indices in batches:
        optimizer.zero_grad()
        F.cross_entropy(-distance(support[indices, None] - centers), labels[indices]).backward()
        optimizer.step()
    return centers.detach()
