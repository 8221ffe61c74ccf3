import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.backbones import ResNet
from torch import nn

from fsdet_ext.engine.precision import choose_precision
from fsdet_ext.models.acceleration import accelerate_modules
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.models.layers import winograd
from tests.plugins.devices import count_host_syncs, simulate_cuda

IMAGES = torch.randn(2, 3, 64, 48, generator=torch.Generator().manual_seed(0))


def build_resnets(depth=18, precision="fp32", **settings):
    """Return a stock ResNet with random batch norm statistics, and its accelerated copy."""
    torch.manual_seed(0)
    stock = ResNet(depth, stem_channels=8, base_channels=8, norm_cfg=dict(type="BN", requires_grad=False), **settings)
    for name, tensor in stock.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else tensor.normal_(std=0.2)
    stock.train()
    accelerated = copy.deepcopy(stock)
    accelerate_modules([accelerated], precision)
    return stock, accelerated


def use_bottlenecks(model):
    """Give a C4 config a small RoI head to which early projection applies."""
    model.roi_head.shared_head.update(depth=50, stage=1)
    model.rpn_head.feat_channels = 128


def compute_losses(detector, batch):
    torch.manual_seed(1)  # the same sampled anchors and RoIs every time
    return detector.parse_losses(detector(**detector.data_preprocessor(batch(), True), mode="loss"))[1]


@pytest.mark.parametrize(
    "settings", [dict(depth=18), dict(depth=50, frozen_stages=2), dict(depth=18, deep_stem=True, avg_down=True)]
)
def test_folding_changes_neither_outputs_nor_gradients_nor_state(settings, monkeypatch):
    stock, accelerated = build_resnets(**settings)
    expected = stock(IMAGES)[-1]
    expected.square().mean().backward()
    monkeypatch.delattr(torch.nn.functional, "batch_norm")  # every batch norm must be folded
    actual = accelerated(IMAGES)[-1]
    actual.square().mean().backward()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    for parameter, reference in zip(accelerated.parameters(), stock.parameters(), strict=True):
        if reference.grad is None:
            assert parameter.grad is None
        else:
            assert (parameter.grad - reference.grad).norm() < 1e-3 * reference.grad.norm()
    torch.testing.assert_close(accelerated.state_dict(), stock.state_dict())


def test_folded_weights_follow_loading_training_and_swapping():
    def assert_equal_outputs():
        with torch.inference_mode():
            torch.testing.assert_close(accelerated(IMAGES), stock(IMAGES), rtol=1e-3, atol=1e-3)

    stock, accelerated = build_resnets(frozen_stages=1)
    assert_equal_outputs()
    stock.bn1.running_mean.add_(1)
    accelerated.load_state_dict({"bn1.running_mean": stock.bn1.running_mean}, strict=False)
    assert_equal_outputs()
    for network in (stock, accelerated):
        network(IMAGES.clone().requires_grad_())[-1].mean().backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
    assert_equal_outputs()
    for network in (stock, accelerated):
        network.conv1.weight.data.mul_(2)  # as EMAHook does
        network.eval()
    assert_equal_outputs()


def test_a_batch_norm_in_training_mode_is_not_folded():
    stock, accelerated = build_resnets(norm_eval=False)
    torch.testing.assert_close(accelerated(IMAGES)[0], stock(IMAGES)[0], rtol=1e-3, atol=1e-3)


def test_a_custom_block_with_resnet_names_is_not_folded():
    class Bottleneck(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn1 = nn.BatchNorm2d(3).requires_grad_(False)
            self.bn1.running_mean += 1
            self.conv1 = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return self.conv1(self.bn1(x).relu())

    block = Bottleneck().eval()
    expected = block(IMAGES)
    accelerate_modules([block], "fp32")
    torch.testing.assert_close(block(IMAGES), expected)


@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 11))
def test_winograd_convolution_and_its_gradients_equal_the_direct_one(batch_size, height, width):
    shapes = (batch_size, 5, height, width), (7, 5, 3, 3), (7,)
    inputs = [torch.randn(shape, generator=torch.manual_seed(0)).requires_grad_() for shape in shapes]
    x, weight, bias = inputs
    outputs = winograd.convolve(x, winograd.transform_weight(weight), bias), torch.conv2d(x, weight, bias, padding=1)
    results = ((output, *torch.autograd.grad(output.sin().sum(), inputs)) for output in outputs)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_bf16_modules_return_fp32_and_can_be_reset():
    stock, accelerated = build_resnets(precision="bf16")
    expected = stock(IMAGES)[-1]
    actual = accelerated(IMAGES)[-1]
    assert actual.dtype == torch.float32 and 1e-4 < (actual - expected).norm() / expected.norm() < 0.03
    accelerate_modules([accelerated], "fp32")
    torch.testing.assert_close(accelerated(IMAGES)[-1], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_independently_of_the_original(stock_detector, batch, clone):
    detector = stock_detector("c4", use_bottlenecks).train()
    prepare_detector(detector, "bf16")
    expected = compute_losses(detector, batch)
    duplicate = clone(detector)
    for tensor in detector.state_dict().values():
        tensor.zero_()
    assert repr(duplicate) == repr(detector)
    torch.testing.assert_close(compute_losses(duplicate, batch), expected)


def test_optimizations_are_visible_optional_and_chosen_per_device(stock_detector):
    def describe(precision, device="cpu", **options):
        detector = copy.deepcopy(stock).to(device)
        prepare_detector(detector, precision, **options)
        assert list(detector.state_dict()) == list(stock.state_dict())
        assert list(dict(detector.named_parameters())) == list(dict(stock.named_parameters()))
        names = "AutocastResNet", "FusedConv2d", "use_winograd=True", "EarlyProjection", "use_torchvision=True"
        return [name for name in names if name in repr(detector)]

    stock = stock_detector("c4", use_bottlenecks)
    assert describe("fp32") == ["FusedConv2d", "use_winograd=True", "EarlyProjection", "use_torchvision=True"]
    assert describe("bf16", accelerate=False) == ["AutocastResNet"]
    with simulate_cuda() as device:
        assert describe("fp32", device) == ["FusedConv2d", "use_torchvision=True"]


@pytest.mark.parametrize("kind", ["retinanet", "fcos"])
def test_a_one_stage_detector_runs_in_bf16_with_fp32_boxes(stock_detector, batch, kind):
    detector = stock_detector(kind).train()
    expected = compute_losses(detector, batch)
    prepare_detector(detector, "bf16")
    losses = compute_losses(detector, batch)
    assert losses["loss"] != expected["loss"]
    torch.testing.assert_close(losses, expected, rtol=0.05, atol=0.01)
    with torch.no_grad():
        assert detector.eval().test_step(batch())[0].pred_instances.bboxes.dtype == torch.float32


def test_mcnn_trains_on_a_gpu(stock_detector, batch):
    def use_mcnn(model):
        model.type = "MCNN"
        model.rpn_head.type = "PReLURPNHead"

    with simulate_cuda() as device:
        detector = stock_detector("c4", use_mcnn).to(device).train()
        prepare_detector(detector, "fp32")
        detector.guidance.consolidate()
        compute_losses(detector, batch)["loss"].backward()
        with count_host_syncs() as syncs:
            detector.guidance.add_penalty_gradient(strength=0.1, memory=2)
        assert not syncs.total and detector.guidance.fisher.any()


@pytest.mark.parametrize(("has_native_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_selects_bf16_only_where_it_is_native(monkeypatch, has_native_bf16, expected):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: has_native_bf16)
    assert choose_precision("auto", torch.device("cpu")) == expected
