import pytest
import torch

from fsdet_ext.engine.hooks.gradient_control_hook import GradientControlHook
from fsdet_ext.errors import FsdetError


def compute_gradients(detector, batch, includes_loss=lambda name: True):
    torch.manual_seed(1)  # the same sampled anchors and RoIs every time
    detector.zero_grad()
    losses = detector(**detector.data_preprocessor(batch(), True), mode="loss")
    detector.parse_losses({name: loss for name, loss in losses.items() if includes_loss(name)})[0].backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in detector.named_parameters()
        if parameter.requires_grad
    }


@pytest.mark.parametrize(
    ("kind", "scales"),
    [("c4", [(0.25, 0.75), (0, 0.1), (1, 0), (0, 0)]), ("fpn", [(0, 0.1)]), ("cascade_mask", [(0.25, 0.75)])],
)
def test_backbone_gets_the_weighted_sum_and_head_gradients_are_unchanged(stock_detector, batch, kind, scales):
    detector = stock_detector(kind).train()
    unscaled = compute_gradients(detector, batch)
    rpn = compute_gradients(detector, batch, lambda name: "rpn" in name)
    rcnn = compute_gradients(detector, batch, lambda name: "rpn" not in name)
    assert all(branch["backbone.layer3.0.conv1.weight"].abs().max() > 0 for branch in (rpn, rcnn))
    for rpn_scale, rcnn_scale in scales:
        hook = GradientControlHook(rpn_scale, rcnn_scale)
        hook.attach(detector)
        hook.attach(detector)  # must not scale twice
        for name, actual in compute_gradients(detector, batch).items():
            if name.startswith(("backbone", "neck")):
                expected = rpn_scale * rpn[name] + rcnn_scale * rcnn[name]
                assert (actual - expected).norm() <= 1e-4 * expected.norm(), name
            else:
                assert torch.equal(actual, unscaled[name]), name
        hook.detach()
    assert all(torch.equal(gradient, unscaled[name]) for name, gradient in compute_gradients(detector, batch).items())


def test_rejects_invalid_scales_and_one_stage_detectors():
    with pytest.raises(FsdetError, match="rcnn_scale"):
        GradientControlHook(0, -0.1)
    with pytest.raises(FsdetError, match="needs an RPN"):
        GradientControlHook(0, 0.1).attach(torch.nn.Identity())
