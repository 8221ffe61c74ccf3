import math

import numpy as np
import pytest
import torch
from easyfsl import methods
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from sklearn.linear_model import Ridge
from torch.nn import functional as F

from fsdet_ext.datasets.episodes import Episodes, EpisodeSampler
from fsdet_ext.evaluation.episodes import run_episodes, score_episodes
from fsdet_ext.evaluation.rates import compute_wilson_interval
from fsdet_ext.models.cls_heads.base import EpisodeBatch, FewShotHead
from tools.benchmarks.episodes import tune_step_by_step

HEADS = [name for name, cls in MODELS.module_dict.items() if isinstance(cls, type) and issubclass(cls, FewShotHead)]


def build_head(name, channels=12, **settings):
    torch.manual_seed(0)
    return MODELS.build(dict(type=name, channels=channels, num_classes=4, **settings)).eval()


def make_episodes(shot, channels=12, count=6):
    """Return the features of 6 classes with 10 images each, and 3-way episodes."""
    torch.manual_seed(1)
    features = (torch.randn(6, 1, channels) * 0.5 + torch.randn(6, 10, channels) + 1).flatten(0, 1)
    return features, EpisodeSampler(dict.fromkeys("abcdef", 10), 3, shot, 4).draw(count, 0)


def gather_inputs(features, episodes):
    labels = torch.arange(3).repeat_interleave(episodes.support.shape[2])
    support, query = (features[torch.tensor(indices)].flatten(1, 2) for indices in (episodes.support, episodes.query))
    return support, labels, query


def score_with_easyfsl(model, support, labels, query):
    scores = []
    for episode_support, episode_query in zip(support, query, strict=True):
        model.process_support_set(episode_support, labels)
        scores.append(model(episode_query))
    return torch.stack(scores)


@pytest.mark.parametrize("shot", [1, 4])
@torch.no_grad()
def test_scores_match_easyfsl(shot):
    features, episodes = make_episodes(shot)
    inputs = gather_inputs(features, episodes)
    expected = score_with_easyfsl(methods.PrototypicalNetworks(), *inputs)
    torch.testing.assert_close(build_head("ProtoNetHead", distance="euclidean")(*inputs), expected)
    predictions = run_episodes(build_head("ProtoNetHead"), features, episodes)
    assert (predictions.reshape(6, -1) == expected.argmax(2).numpy()).all()

    head = build_head("SimpleShotHead", distance="cosine")
    head.fit_base_features(features)
    reference = methods.SimpleShot(feature_centering=features.mean(0), feature_normalization=2)
    torch.testing.assert_close(head(*inputs) + 1, score_with_easyfsl(reference, *inputs))

    head = build_head("MatchingNetHead", context=True)
    reference = methods.MatchingNetworks(
        feature_dimension=12, support_encoder=head.support_encoder, query_encoder=head.query_encoder
    )
    torch.testing.assert_close(head(*inputs), score_with_easyfsl(reference, *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "distance"),
    [
        ("squared", lambda differences: differences.square().sum(2)),
        ("euclidean", lambda differences: differences.norm(dim=2)),
        ("manhattan", lambda differences: differences.abs().sum(2)),
    ],
)
def test_batched_center_tuning_matches_per_episode_sgd(name, distance):
    features, episodes = make_episodes(3, channels=20, count=2)
    support, labels, _ = gather_inputs(0.2 * features.double(), episodes)
    head = build_head("CentreTuningHead", 20, distance=name)
    batches = head.tuning.draw_batches(9)
    assert len(batches) == 300
    assert sorted(torch.cat(batches[:3]).tolist()) == list(range(9))
    tuned = head.adapt(support, F.one_hot(labels).double())
    expected = torch.stack([tune_step_by_step(episode, labels, batches, distance) for episode in support])
    torch.testing.assert_close(tuned, expected)
    assert (tuned - support.unflatten(1, (3, 3)).mean(2)).abs().max() > 0.1


def test_one_shot_is_not_tuned():
    inputs = gather_inputs(*make_episodes(1))
    assert torch.equal(build_head("CentreTuningHead")(*inputs), build_head("ProtoNetHead")(*inputs))


def test_the_center_loss_matches_worked_values():
    features = F.pad(torch.tensor([[0.0], [2], [10], [10], [3], [8]]), (0, 1))  # the centers are at 1 and 10
    labels = torch.tensor([0, 0, 1, 1, 0, 1])
    batch = EpisodeBatch(features, 3 * labels, labels, way=2, support_count=4)
    losses = build_head("CentreTuningHead", 2, scale=0.1).train().loss(batch)
    assert losses["loss_center"] == pytest.approx(0.001 * (1 + 1 + 4 + 4))
    assert losses["loss_class"] == pytest.approx(math.log1p(math.exp(0.4 - 4.9)), rel=1e-4)


@torch.no_grad()
def test_acl2n_matches_worked_values():
    head = build_head("ACL2NHead", 2)
    head.cl2n.mean[:] = torch.tensor([1, 1])
    head.beta[:] = torch.tensor([2, 3])
    head.gamma[:] = torch.tensor([1, 0.5])
    logits = head(torch.tensor([[[5.0, 1], [1, 3]]]), torch.arange(2), torch.tensor([[[4.0, 5]]]))
    # The supports become (3, 1) and (1, 3), and the query (2.3, 2.9).
    assert logits.flatten().tolist() == pytest.approx([-(0.49 + 3.61), -(1.69 + 0.01)], abs=1e-5)


@torch.no_grad()
def test_clfs_matches_worked_values():
    head = build_head("CLFSHead", 2, width=2)
    head.image_projection.weight[:] = torch.eye(2)
    head.label_projection.weight[:] = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 1]])
    head.image_projection.bias[:] = head.label_projection.bias[:] = 0
    labels = torch.tensor([0, 1, 0, 1])
    batch = EpisodeBatch(torch.eye(2).repeat(2, 1), 3 * labels, labels, way=2, support_count=2)
    losses = head.loss(batch)  # each row holds two cosines of 1 and two of 0
    assert losses["loss_contrastive"] == pytest.approx(-math.log(math.exp(0.5) / (2 * math.exp(0.5) + 2)))
    assert losses["loss_class"] == pytest.approx(0.2 * math.log1p(math.exp(-2)))
    head.contrast = False
    assert head.compute_contrastive_loss(batch) == 0
    head.label_projection = None
    assert head.compute_contrastive_loss(batch) == pytest.approx(-math.log(math.exp(0.5) / (math.exp(0.5) + 2)))


@pytest.mark.parametrize("channels", [4, 30])
def test_ridge_matches_scikit_learn_with_balanced_class_weights(channels):
    features = F.normalize(make_episodes(1, channels)[0][:14])
    support, query = features.split(10)
    labels = torch.tensor([0] * 7 + [1] * 2 + [2])
    weights = 1 / labels.bincount()[labels] / 3
    variance = weights @ (support - weights @ support).square().sum(1)
    reference = Ridge(alpha=float(0.3 * variance / 10)).fit(support, F.one_hot(labels), weights)
    logits = build_head("RidgeHead", channels)(support[None], labels, query[None])[0]
    np.testing.assert_allclose(logits / 12 + 1 / 3, reference.predict(query), atol=1e-4)


@pytest.mark.parametrize("shot", [1, 5])
def test_ridge_rejects_only_out_of_distribution_queries(shot):
    torch.manual_seed(5)
    points = 2 * torch.randn(64) + torch.randn(3, 1, 64) + 0.3 * torch.randn(3, shot + 3, 64)
    head = build_head("RidgeHead", 64)
    adapted = head.adapt(points[:, :shot].reshape(1, -1, 64), torch.eye(3).repeat_interleave(shot, 0))
    assert head.score_in_distribution(adapted, points[:, shot:].reshape(1, -1, 64)).min() > 0.9
    outliers = 2 * torch.randn(1, 9, 64)
    assert head.score_in_distribution(adapted, outliers).max() < 0.01
    assert torch.equal(head.predict(adapted, outliers).argmax(2), head.score(adapted, outliers).argmax(2))


BACKBONES = [
    dict(type="ResNet12", widths=(4, 8)),
    dict(type="AFPResNet10", widths=(8, 16)),
    dict(type="ResNet", depth=18, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)),
    dict(
        type="VisionTransformer",
        img_size=32,
        arch=dict(embed_dims=8, num_layers=1, num_heads=1, feedforward_channels=8),
    ),
    dict(type="TimmNetwork", name="test_convnext", weights=None),
    dict(type="TIMMBackbone", model_name="test_vit", img_size=32),
]


def make_data_samples():
    return [DataSample(metainfo={"class_index": index % 2 * 3, "is_support": index < 4}) for index in range(6)]


@pytest.mark.parametrize("name", HEADS)
def test_every_head_trains_on_every_backbone(name):
    init_default_scope("mmpretrain")
    for backbone in BACKBONES:
        model = MODELS.build(
            dict(type="FewShotClassifier", size=32, num_classes=4, backbone=backbone, head=dict(type=name))
        )
        model.freeze_unused_parameters()
        model.parse_losses(model(torch.randn(6, 3, 32, 32), make_data_samples(), "loss"))[0].backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
        assert len(gradients) > 10
        assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients), backbone


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_a_query_depends_on_no_other_query_or_episode(name):
    head = build_head(name)
    features, episodes = make_episodes(2)
    if head.uses_feature_maps:
        features = features[..., None, None].repeat(1, 1, 3, 3)
    support, labels, query = gather_inputs(features, episodes)
    expected = head(support[2:3], labels, query[2:3, 5:6])
    torch.testing.assert_close(head(support, labels, query)[2:3, 5:6], expected, atol=1e-4, rtol=1e-4)


def test_episode_scores_match_worked_values():
    labels = np.repeat([0, 1, 2], 3)
    indices = np.array([[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [0, 1, 2]]])
    episodes = Episodes(indices[..., :1], indices[..., 1:])
    predictions = np.array([[[0, 0], [1, 0]], [[1, 1], [1, 0]]])
    scores = score_episodes(episodes, predictions, labels, ["a", "b", "c"], ["b", "c"])
    assert scores["overall"] == {"accuracy": 50, "ci95": pytest.approx(1.96 * 25)}
    assert (scores["base"]["accuracy"], scores["novel"]["accuracy"]) == (75, 25)
    assert scores["confusion"] == [[3, 0, 1], [1, 1, 0], [2, 0, 0]]
    assert compute_wilson_interval(8, 10) == pytest.approx([49.02, 94.33], abs=0.01)
