"""PyTorch's fused attention on a CPU takes twice as long in bf16 as the plain formula, one head at a time.

Can be removed when `scaled_dot_product_attention` is the faster of the two at about 1,000 tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class PlainAttention(TorchFunctionMode):
    """Within this context, unmasked bf16 attention on a CPU uses the plain formula. For inference only."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3 and all(map(_is_unset, kwargs.values())):
            query, key, value = args
            if query.device.type == "cpu" and query.dtype == torch.bfloat16:
                return _compute_attention(query, key, value)
        return func(*args, **kwargs)


def _is_unset(option: Any) -> bool:
    return not isinstance(option, Tensor) and not option


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each argument is (batch, heads, tokens, channels). The scores of one head fit in the CPU's cache."""
    heads = zip(*(x.flatten(0, 1) for x in (query * query.shape[-1] ** -0.5, key, value)), strict=True)
    return torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads]).unflatten(0, query.shape[:2])
