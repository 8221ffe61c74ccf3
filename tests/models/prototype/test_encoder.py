import pytest
import torch
from torch.nn import functional as F

from fsdet_ext.compat.cpu_attention import PlainAttention
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.backbones.frozen_encoder import FrozenEncoder

IMAGES = 255 * torch.rand(2, 3, 96, 128, generator=torch.Generator().manual_seed(0))


def test_the_last_map_matches_timm():
    encoder = FrozenEncoder("test_vit", None, patches=48)
    expected = F.normalize(encoder.net.forward_features((IMAGES / 255 - 0.5) / 0.5)[:, 1:], dim=2).view(2, 6, 8, -1)
    assert torch.allclose(encoder(encoder.normalize(IMAGES))[2], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_resnet"])
def test_transformers_and_convolutional_networks_share_one_grid(name):
    encoder = FrozenEncoder(name, None, patches=48)
    assert [x.shape for x in encoder(encoder.normalize(IMAGES))] == [
        (2, 6, 8, channels) for channels in encoder.channels
    ]


def test_low_precision_follows_the_weights_and_stays_out_of_the_state():
    encoder = FrozenEncoder("test_vit", None, patches=48)
    keys = set(encoder.state_dict())
    for _ in range(2):
        encoder.load_state_dict(FrozenEncoder("test_vit", None).state_dict())
        encoder.set_precision(torch.float32)
        exact = encoder(encoder.normalize(IMAGES))[2]
        encoder.set_precision(torch.bfloat16)
        assert 0.999 < (encoder(encoder.normalize(IMAGES))[2] * exact).sum(3).min() < 1 - 1e-6
    assert set(encoder.state_dict()) == keys and encoder.net.pos_embed.dtype == torch.float32


@torch.inference_mode()
def test_low_precision_runs_on_weights_built_in_inference_mode():
    encoder = FrozenEncoder("test_vit", None, patches=48)
    expected = encoder(encoder.normalize(IMAGES))[2]
    encoder.set_precision(torch.bfloat16)
    assert (encoder(encoder.normalize(IMAGES))[2] * expected).sum(3).min() > 0.999


@pytest.mark.parametrize(("name", "message"), [("nonsense", "not a timm model"), ("mixer_s32_224", "any size")])
def test_an_unsuitable_network_is_rejected(name, message):
    with pytest.raises(FsdetError, match=message), torch.device("meta"):
        FrozenEncoder(name, None)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 1.0}, {"attn_mask": torch.eye(9, dtype=bool)}])
def test_plain_attention_matches_fused_attention(options):
    inputs = torch.randn(3, 2, 3, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with PlainAttention():
        actual = F.scaled_dot_product_attention(*inputs, **options)
    assert torch.allclose(actual.float(), F.scaled_dot_product_attention(*inputs.float(), **options), atol=0.03)
