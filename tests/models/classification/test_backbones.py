import pytest
import torch
from mmengine.registry import init_default_scope
from torch import nn

from fsdet_ext.apis.classification.visualize import compute_grad_cam
from fsdet_ext.models.backbones.afp import AFPResNet10
from fsdet_ext.models.backbones.few_shot_backbones import ResNet12
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.models.necks.channel_attention import ChannelAttention


def test_channel_attention_matches_worked_values():
    x = torch.tensor([[[[1.0, 3]], [[-4, 0]]]])
    attention = ChannelAttention(2)
    torch.testing.assert_close(attention(x), x * torch.tensor([3 + 2.0, 0 - 2]).sigmoid()[:, None, None])
    assert not list(attention.parameters()) and list(ChannelAttention(2, reduction=2).parameters())


@torch.no_grad()
def test_an_afp_block_weights_its_four_branches():
    block = AFPResNet10(widths=(2,)).eval()[1]
    for branch in (block.single_conv, block.double_conv):
        branch[-1][1].weight.zero_()
    block.weights[:] = torch.tensor([1.0, 4, 2, 3]).log()
    x = torch.tensor([[0.0, 4], [8, 12]]).expand(1, 2, 2, 2)
    means = torch.tensor([[6.0, 8], [10, 12]])
    torch.testing.assert_close(block(x)[0, 0], 0.1 * x[0, 0] + 0.2 * 12 + 0.3 * means)


@pytest.mark.parametrize(
    ("weighting", "initial_weight", "is_trainable"), [("softmax", 0.25, 1), ("fixed", 0.25, 0), ("unnormalised", 1, 1)]
)
def test_afp_weightings(weighting, initial_weight, is_trainable):
    net = AFPResNet10(widths=(8, 8, 16, 16), weighting=weighting)
    assert net(torch.randn(2, 3, 84, 84))[0].shape == (2, 16, 3, 3)
    assert list(net.get_learned_weights().values()) == [initial_weight] * 16
    assert net[1].weights.requires_grad == is_trainable


def test_resnet12_has_twelve_layers():
    assert sum(isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3) for layer in ResNet12().modules()) == 12


def test_grad_cam_highlights_the_discriminative_pixel():
    init_default_scope("mmpretrain")
    model = FewShotClassifier(dict(type="Conv4", widths=(3,)), dict(type="ProtoNetHead"), size=4).eval()
    model.backbone = nn.Identity()
    image = torch.zeros(1, 3, 4, 4)
    image[0, 1, 0, 3] = 9
    image[0, 0, 2, 0] = 2
    heatmaps, predictions = compute_grad_cam(model, image, torch.eye(3)[None])
    assert predictions.tolist() == [1]
    assert heatmaps[0].nonzero().tolist() == [[0, 3]]
