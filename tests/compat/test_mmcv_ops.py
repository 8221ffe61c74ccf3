import sys

import pytest
import torch
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss

from fsdet_ext.compat import channels_last_ops, mmcv_ext

requires_fallback_ops = pytest.mark.skipif(mmcv_ext.is_compiled(), reason="compiled mmcv has every op")
BOXES = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]])
SCORES = torch.tensor([0.5, 0.9, 0.7])


def test_nms_matches_worked_values():
    assert ops.nms(BOXES, SCORES, 0.5)[1].tolist() == [1, 2]
    assert ops.batched_nms(BOXES, SCORES, torch.tensor([0, 1, 1]), dict(iou_threshold=0.5))[1].tolist() == [1, 2, 0]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_roi_align_and_its_gradient_match_worked_values(memory_format):
    features = torch.arange(32.0).view(1, 2, 4, 4).contiguous(memory_format=memory_format).requires_grad_()
    layer = ops.RoIAlign(2)
    if memory_format == torch.channels_last:
        channels_last_ops.use_torchvision_roi_align(layer)
    pooled = layer(features, torch.tensor([[0.0, 0, 0, 4, 4]]))  # each bin is the mean of four positions
    assert pooled[0].tolist() == [[[2.5, 4.5], [10.5, 12.5]], [[18.5, 20.5], [26.5, 28.5]]]
    pooled[0, 1, 0, 0].backward()
    assert features.grad[0, 1, :2, :2].eq(0.25).all() and features.grad.sum() == 1


@pytest.mark.parametrize(("pool_mode", "expected"), [("avg", True), ("max", False)])
def test_channels_last_requires_that_no_compiled_op_remains(pool_mode, expected):
    model = torch.nn.Sequential(ops.RoIAlign(2, pool_mode=pool_mode))
    assert not channels_last_ops.supports_channels_last(model)
    channels_last_ops.use_torchvision_roi_align(model)
    assert channels_last_ops.supports_channels_last(model) is expected


@requires_fallback_ops
def test_focal_loss_op_and_its_gradient_equal_mmdets_python_version():
    logits = (4 * torch.randn(5, 3, generator=torch.manual_seed(0))).requires_grad_()
    labels = torch.tensor([0, 3, 2, 3, 1])  # 3 is the background
    options = dict(weight=torch.rand(5), gamma=1.5, alpha=0.3, avg_factor=2)
    losses = (
        sigmoid_focal_loss(logits, labels, **options),
        py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], **options),
    )
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in losses))


@requires_fallback_ops
def test_roi_align_accepts_bf16():
    features = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    ops.roi_align(features, torch.tensor([[0.0, 0, 0, 4, 4]]), 1).sum().backward()
    assert features.grad.eq(1 / 16).all()


@requires_fallback_ops
@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.nms(BOXES, SCORES, 0.5, offset=1),
        lambda: ops.soft_nms(BOXES, SCORES),
        lambda: ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.zeros(1, 5)),
    ],
)
def test_unsupported_ops_raise(call):
    with pytest.raises(NotImplementedError, match="needs compiled mmcv"):
        call()


def test_a_compiled_module_takes_precedence_over_the_fallback(tmp_path, monkeypatch):
    (tmp_path / "_ext.py").touch()
    monkeypatch.delitem(sys.modules, mmcv_ext.NAME)
    monkeypatch.setattr("mmcv.__path__", [str(tmp_path)])
    assert mmcv_ext.is_compiled()
