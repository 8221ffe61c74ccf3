"""Mixed precision for single modules. Box coordinates must stay in fp32: bf16 rounds 1203 to 1200."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdet_ext.engine.precision import autocast


class Autocast(nn.Module):
    """A mixin that runs `forward` under autocast to `autocast_dtype`, and returns fp32 tensors."""

    autocast_dtype = torch.float32

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        with autocast(device, self.autocast_dtype):
            outputs = super().forward(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: x.float() if x.dtype == self.autocast_dtype else x, outputs)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"autocast_dtype={self.autocast_dtype}")))
