"""Selection of the device and of the floating-point precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from mmengine.device import utils as mmengine_device

from fsdet_ext.errors import FsdetError, validate_choice

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_MIN_BF16_CAPABILITY = (8, 0)  # Ampere
_MMENGINE_DEFAULT_DEVICE = mmengine_device.DEVICE
_device_overrides: list[torch.device] = []  # process-wide, so that worker threads see them


def get_default_device() -> torch.device:
    """Return the device of the innermost `use_device`, else CUDA if it is available, else the CPU."""
    if _device_overrides:
        return _device_overrides[-1]
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parse_device(name: str | torch.device) -> torch.device:
    """Return the device `name`. Raise FsdetError if it is invalid or unavailable."""
    try:
        device = torch.device(str(name))
    except RuntimeError as error:
        raise FsdetError(f"Invalid device {name!r}. Expected cpu, cuda or cuda:INDEX.") from error
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # the type depends on the backend and the build
        available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise FsdetError(f"The device '{name}' is not available. Available devices: {', '.join(available)}.") from error
    return device


@contextmanager
def use_device(device: str | torch.device | None) -> Iterator[None]:
    """Make `device` the default device of this package and of mmengine. None keeps the current default."""
    with ExitStack() as stack:
        if device is not None:
            selected = parse_device(device)
            if selected.type == "cuda" and selected.index is not None:
                stack.enter_context(torch.cuda.device(selected))  # mmengine uses the current CUDA device
            _device_overrides.append(selected)
            stack.callback(_remove_override, selected)
            mmengine_device.DEVICE = selected.type
        yield


def _remove_override(device: torch.device) -> None:
    _device_overrides[:] = [override for override in _device_overrides if override is not device]
    mmengine_device.DEVICE = _device_overrides[-1].type if _device_overrides else _MMENGINE_DEFAULT_DEVICE


def choose_precision(requested: str, device: torch.device) -> str:
    """Resolve "auto" to the fastest type that `device` supports natively. Emulated bf16 is slower than fp32."""
    if validate_choice("precision", requested, ("auto", *DTYPES)) != "auto":
        return requested
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= _MIN_BF16_CAPABILITY else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
