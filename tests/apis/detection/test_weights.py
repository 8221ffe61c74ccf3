import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope

from fsdet_ext.apis.detection.benchmark.weights import load_base_weights
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detector_setup import prepare_detector


@pytest.fixture
def build(stock_detector):
    return lambda classes, **head: stock_detector(
        "c4", lambda m: m.roi_head.bbox_head.update(num_classes=classes, **head)
    )


@pytest.mark.parametrize("new", [["dog", "yak", "cat"], ["yak", "cat"]])  # the second leaves the head's size as it is
def test_rows_are_mapped_by_name(build, new):
    base = build(2)
    detector = build(len(new))
    for parameter in base.parameters():
        torch.nn.init.normal_(parameter)
    load_base_weights(detector, base.state_dict(), ["cat", "dog"], new)
    old = base.roi_head.bbox_head
    head = detector.roi_head.bbox_head
    cat, yak = map(new.index, ("cat", "yak"))
    for name in ("weight", "bias"):
        old_cls, cls = getattr(old.fc_cls, name), getattr(head.fc_cls, name)
        old_reg, reg = getattr(old.fc_reg, name).split(4), getattr(head.fc_reg, name).split(4)
        assert torch.equal(cls[cat], old_cls[0]) and torch.equal(cls[-1], old_cls[-1]) and cls[yak].abs().max() < 0.1
        assert torch.equal(reg[cat], old_reg[0]) and torch.allclose(reg[yak], (old_reg[0] + old_reg[1]) / 2)
    assert torch.equal(detector.backbone.conv1.weight, base.backbone.conv1.weight)


def test_the_rows_of_an_anchor_free_head_are_mapped_by_name():
    """A new class starts at the focal loss's prior probability."""
    init_default_scope("mmdet")
    settings = dict(type="FCOSHead", in_channels=32, feat_channels=32, stacked_convs=1)
    base, detector = (
        torch.nn.ModuleDict({"bbox_head": MODELS.build(settings | {"num_classes": count})}) for count in (2, 3)
    )
    load_base_weights(detector, base.state_dict(), ["cat", "dog"], ["dog", "yak", "cat"])
    old, new = (model.bbox_head.conv_cls for model in (base, detector))
    assert torch.equal(new.weight[[2, 0]], old.weight) and torch.equal(new.bias[[2, 0]], old.bias)
    assert new.bias[1].sigmoid().item() == pytest.approx(0.01)
    assert torch.equal(detector.bbox_head.cls_convs[0].conv.weight, base.bbox_head.cls_convs[0].conv.weight)


def test_any_other_mismatch_is_rejected(build, stock_detector):
    for state in (stock_detector("fpn").state_dict(), build(2, in_channels=64).state_dict()):
        with pytest.raises(FsdetError, match="do not fit"):
            load_base_weights(build(1), state, ["cat", "dog"], ["yak"])


def test_freezing_names_the_known_modules(build):
    detector = build(1)
    prepare_detector(detector, "fp32", ["roi_head.shared_head"])
    assert not any(parameter.requires_grad for parameter in detector.roi_head.shared_head.parameters())
    with pytest.raises(FsdetError, match=r"roi_head\.shared_head"):
        prepare_detector(detector, "fp32", ["res5"])


@pytest.mark.parametrize("architecture", ["c4", "fpn"])
def test_a_prepared_detector_has_the_stock_losses(stock_detector, batch, architecture):
    losses = []
    for is_prepared in (False, True):
        detector = stock_detector(architecture).train()
        if is_prepared:
            prepare_detector(detector, "fp32")
        losses.append(detector.parse_losses(detector(**detector.data_preprocessor(batch(), True), mode="loss"))[1])
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
