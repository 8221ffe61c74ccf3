"""mmengine's distributed setup assumes CUDA: it sets a device and passes `device_ids`.

Remove when mmengine runs torchrun jobs on a CPU.
"""

import atexit
import gc
import multiprocessing
import os
from inspect import signature
from typing import Any
from unittest import mock

import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS
from torch.nn.parallel import DistributedDataParallel

# PyTorch 2.11 has only the second name, which later releases deprecate.
BUFFER_SYNC_OPTION = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in signature(DistributedDataParallel).parameters
)


def init_process_group(launcher: str, dist_cfg: dict[str, Any]) -> None:
    """Join the process group before any Runner is built."""
    if launcher == "none" or dist.is_distributed():
        return
    if os.name == "posix":
        multiprocessing.set_start_method("fork", force=True)  # or mmengine picks "spawn", and its Runner warns of that
    if get_device() == "cuda":  # follows `use_device`
        dist.init_dist(launcher, **dist_cfg)
        return
    with mock.patch.object(torch.cuda, "set_device"):
        dist.init_dist(launcher, **{**dist_cfg, "backend": "gloo"})
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    """Stop gloo's threads. One that is freeing a tensor during interpreter shutdown aborts the process."""
    gc.collect()  # they stop with the group's last reference, which an uncollected model wrapper may hold
    if dist.is_distributed():
        torch.distributed.destroy_process_group()


@MODEL_WRAPPERS.register_module()
class AnyDeviceDataParallel(MMDistributedDataParallel):
    def __init__(self, module: torch.nn.Module, device_ids: list[int], **kwargs: Any) -> None:
        on_cpu = next(module.parameters()).device.type == "cpu"
        super().__init__(module=module, device_ids=None if on_cpu else device_ids, **kwargs)
