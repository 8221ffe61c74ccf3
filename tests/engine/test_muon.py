import pytest
import timm.optim
import torch

from fsdet_ext.engine.optimizers.muon import MuonAdam


def build_parameters(shape):
    return [torch.nn.Parameter(torch.ones(shape)) for _ in range(2)]


def apply_random_gradients(parameters, optimizers):
    for _ in range(5):
        gradient = torch.randn(parameters[0].shape)
        for parameter, optimizer in zip(parameters, optimizers, strict=True):
            parameter.grad = gradient.clone()
            optimizer.step()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (80, 16)])
def test_a_matrix_update_has_the_gradients_singular_vectors(shape, precision):
    weight = torch.nn.Parameter(torch.ones(shape))
    weight.grad = 1e-8 * torch.randn(shape)  # below the range of fp16
    MuonAdam([weight], lr=0.1, weight_decay=0.5, precision=precision).step()
    update = ((0.95 - weight.detach()) / 0.1).flatten(1)
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    values = left.T @ update @ right.T
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25
    assert (values - values.diag().diag()).abs().max() < 0.05


def test_matrix_updates_equal_those_of_timms_muon():
    actual, expected = parameters = build_parameters((16, 8, 3, 3))
    settings = dict(lr=0.1, momentum=0.9, weight_decay=0.1)
    reference = timm.optim.Muon([expected], **settings, nesterov=True, ns_coefficients="original", adjust_lr_fn=None)
    apply_random_gradients(parameters, [MuonAdam([actual], **settings, precision="fp32"), reference])
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)  # timm computes in bf16


@pytest.mark.parametrize("shape", [(7,), (5, 48)])
def test_biases_and_thin_layers_use_adam(shape):
    actual, expected = parameters = build_parameters(shape)
    reference = torch.optim.Adam([expected], lr=0.1, betas=(0.9, 0.95))
    apply_random_gradients(parameters, [MuonAdam([actual], lr=0.4, weight_decay=0.1), reference])
    torch.testing.assert_close(actual, expected)
