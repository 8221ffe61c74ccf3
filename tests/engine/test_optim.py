import copy

import pytest
import torch

from fsdet_ext.engine.optimizers.guarded_wrapper import GuardedOptimWrapper
from fsdet_ext.engine.optimizers.scheduler import WarmupDropLR


def build_wrapper(**kwargs):
    weight = torch.nn.Parameter(torch.zeros(2))
    return weight, GuardedOptimWrapper(torch.optim.SGD([weight], lr=1.0), **kwargs)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [-3, -4]),
        ({"max_norm": 1}, [-0.6, -0.8]),
        ({"clip_grad": {"max_norm": 7 / 2, "norm_type": 1}}, [-1.5, -2]),
        ({"clip_grad": {"type": "value", "clip_value": 3.5}}, [-3, -3.5]),
    ],
)
@pytest.mark.parametrize("fp16", [False, True])
def test_accumulated_gradients_are_averaged_then_clipped(settings, expected, fp16):
    weight, wrapper = build_wrapper(fp16=fp16, **copy.deepcopy(settings))
    wrapper.defer_updates(2)
    wrapper.update_params(6 * weight[0])
    wrapper.update_params(8 * weight[1])
    assert not weight.any()
    assert wrapper.finish_update({"loss": torch.tensor([0.5])}) == {"loss": 0.5}
    assert weight.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("compute_loss", "cause"),
    [(lambda weight: weight.sum() + float("nan"), "loss"), (lambda weight: weight.sqrt().sum(), "gradient")],
)
def test_a_non_finite_update_is_not_applied(compute_loss, cause):
    weight, wrapper = build_wrapper()
    wrapper.defer_updates(2)
    wrapper.update_params(compute_loss(weight))
    wrapper.update_params(weight.sum())
    with pytest.raises(FloatingPointError, match=cause):
        wrapper.finish_update({})
    assert weight.tolist() == [0, 0]


def test_an_fp16_overflow_skips_its_update_and_halves_the_scale():
    weight, wrapper = build_wrapper(fp16=True)
    scale = wrapper.scaler.get_scale()
    wrapper.update_params(weight.sum() * 1e36)
    assert weight.tolist() == [0, 0]
    assert wrapper.scaler.get_scale() == scale / 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(warmup=0.4, drops=[0.6, 0.9]), [0.25, 0.5, 0.75, 1, 1, 1, 0.1, 0.1, 0.1, 0.01]),
        (dict(decay=0.4), [1] * 7 + [0.75, 0.5, 0.25]),
        (dict(warmup=0.4, decay=0.9), [0.5, 4 / 4.5, 3 / 4.5, 2 / 4.5, 1 / 4.5]),
        (dict(warmup=0.03, decay=0.7, drops=[0.8]), [1]),
        (dict(decay=1.0), [1, 0.5]),
    ],
)
def test_the_schedule_equals_worked_values(settings, expected):
    _, wrapper = build_wrapper()
    scheduler = WarmupDropLR(wrapper, **settings, end=len(expected))
    for learning_rate in expected:
        assert wrapper.get_lr()["lr"] == [pytest.approx(learning_rate)]
        wrapper.step()
        scheduler.step()
