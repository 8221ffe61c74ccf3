import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from torchvision.ops import roi_align

from fsdet_ext.bundled import find_config
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.hooks.gradient_control_hook import GradientControlHook
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.models.roi_heads.affine_roi_extractor import AffineRoIExtractor
from fsdet_ext.models.roi_heads.dropout_bbox_head import DropoutBBoxHead
from fsdet_ext.models.roi_heads.matmul_roi_extractor import MatmulRoIExtractor, compute_bin_weights, pool_sparsely
from tests.plugins.devices import count_host_syncs, simulate_cuda

COORDINATES = st.floats(-40, 150).map(lambda value: round(value) + 0.37)  # away from the sampling's discontinuities
SIZES = st.floats(0, 170).map(lambda value: round(value) * 1.013)
ROIS = torch.tensor([[0, 3.0, 9, 170, 101], [1, 40, 40, 47, 60], [1, 9, 9, 9, 9]])


@given(st.lists(st.tuples(st.integers(0, 2), COORDINATES, COORDINATES, SIZES, SIZES), max_size=6), st.integers(1, 7))
def test_dense_and_sparse_pooling_and_their_gradients_equal_torchvision(boxes, bin_count):
    rois = torch.tensor([(i, x, y, x + w, y + h) for i, x, y, w, h in sorted(boxes)]).reshape(-1, 5).double()
    features = torch.randn(3, 2, 6, 9, generator=torch.manual_seed(0)).double().requires_grad_()
    expected = roi_align(features, rois, bin_count, 1 / 16, aligned=True)
    outputs = [MatmulRoIExtractor(bin_count, 16)([features], rois)]
    if boxes:
        weights = compute_bin_weights(rois, bin_count, 16, (6, 9))
        outputs.append(pool_sparsely(features.permute(0, 2, 3, 1), rois[:, 0].long(), *weights).permute(0, 3, 1, 2))
    output_gradient = torch.randn_like(expected)
    expected_gradient = torch.autograd.grad(expected, features, output_gradient)
    for output in outputs:
        torch.testing.assert_close(output, expected)
        torch.testing.assert_close(torch.autograd.grad(output, features, output_gradient), expected_gradient)


def test_matmul_extractor_on_a_gpu_has_the_same_output_and_no_host_sync():
    extractor = MatmulRoIExtractor(3, 16)
    features = torch.randn(2, 4, 9, 12)
    expected = extractor([features], ROIS)
    with simulate_cuda() as device:
        with count_host_syncs() as syncs:
            pooled = extractor([features.to(device)], ROIS.to(device))
        torch.testing.assert_close(pooled.cpu(), expected)
    assert not syncs.total


@pytest.mark.parametrize("style", ["pytorch", "caffe"])
def test_early_projection_changes_neither_scores_nor_controlled_gradients(style):
    init_default_scope("mmdet")
    settings = read_config(find_config("fsod/baselines/defrcn_voc_split1_1shot.py")).model.roi_head
    settings.shared_head.update(depth=50, stage=1, style=style, init_cfg=None)
    settings.bbox_roi_extractor.out_channels = 256
    settings.bbox_head.in_channels = 512
    torch.manual_seed(0)
    stock = torch.nn.ModuleDict({"rpn_head": torch.nn.Identity(), "roi_head": MODELS.build(settings)}).eval()
    stock.with_rpn = stock.with_roi_head = True
    GradientControlHook(0, 0.1).attach(stock)
    for name, tensor in stock.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.3)
    optimized = copy.deepcopy(stock)
    prepare_detector(optimized, "fp32")
    optimized.roi_head.bbox_roi_extractor.roi_layers[0].forward = None  # fails if it is used
    x = torch.randn(2, 256, 9, 12, requires_grad=True)
    results = []
    for head in (stock.roi_head, optimized.roi_head):
        scores = head._bbox_forward([x], ROIS)["cls_score"]
        inputs = x, head.shared_head.layer2[0].conv1.weight, head.bbox_roi_extractor.affine.bias
        results.append((scores, *torch.autograd.grad(scores.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_dropout_applies_only_to_the_classifier_in_training():
    init_default_scope("mmdet")
    head = DropoutBBoxHead(dropout=0.8, in_channels=64, num_classes=2)
    x = torch.rand(3, 64, 4, 4)
    train_cls, train_reg = head.train()(x)
    test_cls, test_reg = head.eval()(x)
    assert torch.equal(train_reg, test_reg) and not torch.equal(train_cls, test_cls)
    torch.testing.assert_close(test_cls, head.fc_cls(x.mean((2, 3))))


def test_affine_is_per_channel():
    extractor = AffineRoIExtractor(roi_layer=dict(type="RoIAlign", output_size=1), out_channels=2, featmap_strides=[1])
    extractor.load_state_dict({"affine.weight": torch.tensor([2.0, 3]), "affine.bias": torch.tensor([0.5, -1])})
    assert extractor([torch.ones(1, 2, 4, 4)], torch.tensor([[0.0, 0, 0, 4, 4]])).flatten().tolist() == [2.5, 2]
