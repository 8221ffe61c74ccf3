"""The size and the transfer of a batch, by device."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CUDA_BATCH_SIZE = 32


def get_default_batch_size(device: torch.device) -> int:
    """One image already occupies a CPU's cores, and a larger batch only falls out of its caches."""
    return _CUDA_BATCH_SIZE if device.type == "cuda" else 1


def stack_on_device(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack host tensors of one shape on `device`, with one copy from pinned memory that does not block the host."""
    if device.type != "cuda":
        return torch.stack(list(tensors)).to(device)
    pinned = torch.empty((len(tensors), *tensors[0].shape), dtype=tensors[0].dtype, pin_memory=True)
    return torch.stack(list(tensors), out=pinned).to(device, non_blocking=True)
