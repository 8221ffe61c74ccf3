"""On a simulated CUDA device, no tensor stays on the host by mistake, and no sync grows with the data."""

import pytest
import torch
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample

import fsdet_ext
from fsdet_ext.apis.classification.fit import add
from fsdet_ext.apis.evaluation.classifier import evaluate_classifier
from fsdet_ext.bundled import find_config
from fsdet_ext.datasets.episodes import EpisodeSampler
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.engine.config import read_config
from fsdet_ext.evaluation import episodes as evaluation
from fsdet_ext.models.cls_heads.base import FewShotHead
from tests.plugins.devices import count_host_syncs, simulate_cuda

TINY_OPTIONS = ["model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32", "precision=fp32"]
HEADS = [name for name, cls in MODELS.module_dict.items() if isinstance(cls, type) and issubclass(cls, FewShotHead)]


def build_model(head_name, device):
    init_default_scope("mmpretrain")
    settings = dict(size=8, num_classes=4, backbone=dict(type="Conv4", widths=(4,)), head=dict(type=head_name))
    if MODELS.get(head_name).adapts_iteratively:
        settings["head"]["test_cfg"] = dict(passes=2)
    return MODELS.build(dict(type="FewShotClassifier", **settings)).to(device)


@pytest.mark.parametrize("name", HEADS)
def test_a_training_step_does_not_sync(name):
    samples = [DataSample(metainfo={"class_index": index % 2 * 3, "is_support": index < 4}) for index in range(6)]
    with simulate_cuda() as device:
        model = build_model(name, device)
        inputs = torch.randn(6, 3, 8, 8, device=device)
        with count_host_syncs() as syncs:
            losses = model(inputs, samples, "loss")
        assert all(loss.is_cuda for loss in losses.values())
    assert not syncs.total, syncs
    assert not syncs.uploads


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_episodes_sync_once_and_predict_never(name, monkeypatch):
    monkeypatch.setattr(evaluation, "_LARGE_BATCH_ELEMENTS", 1)  # one episode per batch
    episodes = EpisodeSampler(dict.fromkeys("abc", 4), 2, 2, 1).draw(3, 0)
    with simulate_cuda() as device:
        model = build_model(name, device).eval()
        model.set_precision("fp32")
        inputs = torch.randn(12, 3, 8, 8, device=device)
        features = model.embed(inputs)
        with count_host_syncs() as syncs:
            evaluation.run_episodes(model.head, features, episodes)
        assert syncs.total == 1, syncs
        model.set_supports(features, [4, 4, 4])
        model.adapt_to_supports()
        with count_host_syncs() as syncs:
            model(inputs, mode="predict")
        assert not syncs.total, syncs


def count_workflow_syncs(root, write_class_images, class_count, image_count):
    """Return the sync counts of `fit`, `add`, `eval` and one `predict` batch."""
    for index in range(class_count):
        write_class_images(root / "old" / f"c{index}", 3 * index, image_count)
        write_class_images(root / "new" / f"c{index}", 3 * index, image_count, start=image_count)
    new_data = read_data(root / "new", None, None)
    with simulate_cuda():
        with count_host_syncs() as fit_syncs:
            model = fsdet_ext.fit(root / "old", cfg_options=TINY_OPTIONS)
        assert model.model.supports.features.is_cuda
        with count_host_syncs() as add_syncs:
            add(model, new_data, read_config(find_config("fit/classifier.py")))
        with count_host_syncs() as eval_syncs:
            assert evaluate_classifier(model, new_data, None, False)[0]["overall"]["accuracy"] == 100
        with count_host_syncs() as predict_syncs:
            model.predict(sorted(root.glob("new/*/*")))
    return [syncs.total for syncs in (fit_syncs, add_syncs, eval_syncs, predict_syncs)]


def test_syncs_do_not_depend_on_the_number_of_images_or_classes(tmp_path, write_class_images):
    counts = count_workflow_syncs(tmp_path / "small", write_class_images, class_count=2, image_count=5)
    assert counts[2:] == [1, 1]
    assert count_workflow_syncs(tmp_path / "large", write_class_images, class_count=4, image_count=7) == counts
