import shutil
from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from PIL import Image
from torch import nn

from fsdet_ext.apis.detection.fit.samples import BACKGROUND_LABEL, Sample, decode_examples
from fsdet_ext.bundled import find_config
from fsdet_ext.continual import PartialAssigner
from fsdet_ext.continual.partial_labels import select_training_boxes
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.hooks.guidance_hook import GuidanceHook
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.engine.optimizers.guarded_wrapper import GuardedOptimWrapper
from fsdet_ext.models.task_modules.guidance import Guidance
from fsdet_ext.structures.annotations import Box
from fsdet_ext.sweep.jobs import Outcome


def test_mcnn_starts_as_faster_rcnn_and_has_no_relu():
    init_default_scope("mmdet")
    mcnn, faster_rcnn = (
        MODELS.build(read_config(find_config(f"continual/{name}.py")).model).eval()
        for name in ("mcnn_lls", "baselines/faster_rcnn")
    )
    added = mcnn.load_state_dict(faster_rcnn.state_dict(), strict=False).missing_keys
    assert all(key.endswith("relu.weight") or key == "guidance.fisher" for key in added) and len(added) == 10
    assert not any(isinstance(module, nn.ReLU) for module in mcnn.modules())
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(*(model.rpn_head(model.extract_feat(image)) for model in (mcnn, faster_rcnn)))
    assert not mcnn.backbone.layer1[0].relu.weight.requires_grad
    assert mcnn.backbone.layer2[0].relu.weight.requires_grad


def test_guidance_adds_the_gradient_of_its_penalty():
    weights = nn.Parameter(torch.tensor([1.0, 2.0]))
    guidance = Guidance([weights])
    guidance.consolidate()
    guidance.fisher += torch.tensor([1.0, 3.0])  # scaled to a mean of 1: 0.5 and 1.5
    weights.data += torch.tensor([0.2, -0.4])
    weights.grad = torch.tensor([3.0, 1.0])
    guidance.add_penalty_gradient(strength=10, memory=2)
    assert weights.grad.tolist() == pytest.approx([3 + 10 * 0.5 * 0.2, 1 - 10 * 1.5 * 0.4])
    assert guidance.fisher.tolist() == [(1 + 9) / 2, (3 + 1) / 2]


def test_training_holds_images_back_and_stores_them(mcnn, read):
    stored = read_model_file(mcnn)
    assert len(decode_examples(stored)) == 5
    assert stored.state["guidance.fisher"].any()
    assert stored.state["rpn_head.prelu.weight"] != 0 and stored.state["backbone.relu.weight"] == 0
    assert read(mcnn.with_name("metrics.json"))["protocol"]["test_pictures"] == 4


def test_a_resumed_training_keeps_its_anchor(mcnn, mcnn_config, fsdet, tmp_path):
    shutil.copy(mcnn.with_name("iter_3.pth"), tmp_path)
    assert "Resumed from iteration 3" in fsdet("train", mcnn_config, "--work-dir", tmp_path, "--resume").out
    resumed, uninterrupted = (read_model_file(path).state for path in (tmp_path / "model.safetensors", mcnn))
    assert all(torch.equal(resumed[key], uninterrupted[key]) for key in uninterrupted)
    fsdet("train", mcnn_config, "--work-dir", tmp_path / "unguided", "--no-test", "--cfg-options", "custom_hooks=[]")
    key = "rpn_head.rpn_conv.weight"
    assert not torch.equal(read_model_file(tmp_path / "unguided/model.safetensors").state[key], uninterrupted[key])


@pytest.mark.parametrize(("partial", "expected"), [(True, [1, 0, 0, -1]), (False, [1, 0, 0, 0])])
def test_only_known_regions_are_assigned_to_background(partial, expected):
    known = Box("a", (0, 0, 20, 20)), Box(BACKGROUND_LABEL, (40, 0, 60, 20))
    boxes = select_training_boxes(Sample(Image.new("RGB", (100, 100)), known, "", partial=partial), ["a"])
    gt_instances, ignored = (
        InstanceData(
            bboxes=torch.tensor([box.xyxy for box in subset]).float().view(-1, 4),
            labels=torch.zeros(len(subset)).long(),
        )
        for subset in ([box for box in boxes if box.crowd == crowd] for crowd in (False, True))
    )
    # The object, a region inside it, known background, and an unreviewed region.
    priors = torch.tensor([[0.0, 0, 20, 20], [5, 5, 10, 10], [41, 0, 61, 20], [70, 70, 90, 90]])
    assigned = PartialAssigner(pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False).assign(
        InstanceData(priors=priors), gt_instances, ignored
    )
    assert assigned.gt_inds.tolist() == expected


def test_mcnn_is_exported(exporter, mcnn, fsdet, tmp_path):
    assert "Against PyTorch's results" in fsdet("export", mcnn, "-o", tmp_path / "mcnn.onnx").out


def test_an_fp16_overflow_leaves_the_fisher_estimate_unchanged():
    weights = nn.Parameter(torch.ones(2))
    model = nn.Module()
    model.guidance = Guidance([weights])
    wrapper = GuardedOptimWrapper(torch.optim.AdamW([weights], lr=0.1, fused=True), max_norm=10, fp16=True)
    GuidanceHook(strength=0.1, memory=2).before_train(SimpleNamespace(model=model, optim_wrapper=wrapper))
    wrapper.update_params(weights.sum() * 1e36)
    assert model.guidance.fisher.tolist() == [0, 0] and weights.tolist() == [1, 1]
    wrapper.update_params(weights.sum() * 2)
    assert model.guidance.fisher.tolist() == pytest.approx([2, 2]) and (weights < 1).all()


def test_a_sweep_of_a_continual_config_writes_its_table(mcnn, mcnn_config, fsdet, tmp_path, read, monkeypatch):
    def reuse_trained_run(jobs, *_):
        for job in jobs:
            job.directory.mkdir(parents=True)
            job.config_path.write_text(job.config_text)
            shutil.copy(mcnn.with_name("metrics.json"), job.metrics_path)
            yield job, Outcome()

    monkeypatch.setattr("fsdet_ext.sweep.workers.run_jobs", reuse_trained_run)
    fsdet("sweep", mcnn_config, "-o", tmp_path)
    expected = read(mcnn.with_name("metrics.json"))["novel"]["AP50"]
    assert [mean["novel"]["AP50"]["mean"] for mean in read(tmp_path / "results.json")["means"]] == [expected]
    assert "trained on train; VOC's all-point AP on val (4 images)" in (tmp_path / "results.md").read_text()
    assert "continual detector" in fsdet("sweep", mcnn_config, "-o", tmp_path, "--splits", 1, status=1).err
