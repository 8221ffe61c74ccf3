"""Checks of GPU behavior that run on a CPU: `simulate_cuda` and `count_host_syncs`.

Both intercept PyTorch's Python API in the calling thread. They do not see into the backward pass.
"""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fsdet_ext.engine.precision import use_device

CUDA = torch.device("cuda:0")

_TORCH_DIRECTORY = str(Path(torch.__file__).parent)
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_HOST_READS |= {"__contains__", "equal", "allclose", "is_nonzero"}
_DYNAMIC_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
_ERROR_CHECKS = {"inverse", "cholesky", *(f"linalg_{name}" for name in ("inv", "solve", "cholesky", "eigh", "svd"))}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_ANY_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_FACTORIES_WITH_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


@dataclass
class SyncCount:
    """Counts by call site. `uploads` holds the blocking host-to-device copies, known only under `simulate_cuda`."""

    sites: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)

    @property
    def total(self):
        return self.sites.total()

    def count_in(self, path_fragment):
        """Return the number of syncs at the call sites whose path contains `path_fragment`."""
        return sum(count for site, count in self.sites.items() if path_fragment in site)

    def __str__(self):
        return "\n".join(f"{count:5d} {site}" for site, count in self.sites.most_common())


_active_counts = []
_active_modes = []


@contextmanager
def count_host_syncs():
    """Yield a SyncCount of the operations that make the host wait for a CUDA device.

    Under `simulate_cuda` only operations on device tensors count. Otherwise every tensor is taken to be on the device.
    """
    with ExitStack() as stack:
        if not _active_modes:
            _enter_mode(stack, _CountingMode())
        _active_counts.append(SyncCount())
        stack.callback(_active_counts.pop)
        yield _active_counts[-1]


@contextmanager
def simulate_cuda():
    """Make a simulated CUDA device the default device, and yield it.

    Its tensors are CPU tensors that report `cuda:0`, so data-dependent code and autograd run. As on a GPU, mixing
    them with host tensors raises, and so does `.numpy()`. Autocast and loss scaling are disabled.
    """
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(
                torch.cuda,
                get_device_capability=lambda device=None: (9, 0),
                get_device_name=lambda device=None: "Simulated GPU",
                is_bf16_supported=lambda **_: True,
                synchronize=lambda device=None: _record("synchronize"),
                _exchange_device=lambda index: 0,
                _maybe_exchange_device=lambda index: 0,
            )
        )
        stack.enter_context(mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _group_tensors))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*(CUDA is not available|no accelerator is found)")
        _enter_mode(stack, _SimulatingMode())
        stack.enter_context(use_device("cuda"))
        yield CUDA


def _group_tensors(*args, group=torch._C._group_tensors_by_device_and_dtype):
    """The foreach helpers read devices in C++, which sees the CPU."""
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in group(*args).items()}


def _enter_mode(stack, mode):
    _active_modes.append(stack.enter_context(mode))
    stack.callback(_active_modes.pop)


def _record(operation, is_upload=False):
    if not _active_counts:
        return
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((_TORCH_DIRECTORY, __file__)):
        frame = frame.f_back
    site = f"{'/'.join(Path(frame.f_code.co_filename).parts[-5:])}:{frame.f_lineno} {operation}"
    for count in _active_counts:
        (count.uploads if is_upload else count.sites)[site] += 1


def _list_tensors(value):
    if isinstance(value, slice):
        return _list_tensors((value.start, value.stop, value.step))
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_sync(name, args, kwargs, is_on_device):
    if name in _INDEXING:
        # A mask needs its count, and a 0-d index its value. Assigning a scalar through one mask is a masked_fill_.
        indices = [index for index in _list_tensors(args[1]) if is_on_device(index)]
        is_fill = name == "__setitem__" and len(indices) == 1 and not isinstance(args[2], Tensor)
        return any(not is_fill if index.dtype == torch.bool else index.ndim == 0 for index in indices)
    if name in _FACTORIES_WITH_DATA:  # from a list of tensors
        return any(is_on_device(t) for arg in args if isinstance(arg, list | tuple) for t in _list_tensors(arg))
    tensors = [tensor for tensor in _list_tensors([*args, *kwargs.values()]) if is_on_device(tensor)]
    if not tensors:
        return False
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        return "output_size" not in kwargs and isinstance(kwargs.get("repeats", args[:2][-1]), Tensor)
    return name in _HOST_READS | _DYNAMIC_SHAPES | _ERROR_CHECKS


def _get_name(function):
    return getattr(function, "__name__", "").partition(".")[0]


class _CountingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = _get_name(function)
        if name == "cpu" or _is_sync(name, args, kwargs, lambda tensor: not hasattr(tensor, "_is_on_host")):
            _record(name)
        result = function(*args, **kwargs)
        if name == "cpu":
            result = result.view_as(result)
            result._is_on_host = True  # so that `.cpu().numpy()` counts once
        return result


def _is_on_device(tensor):
    return not tensor.is_sparse and hasattr(tensor.untyped_storage(), "_is_on_device")


def _mark_on_device(value):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor) and not tensor.is_sparse:
            tensor.untyped_storage()._is_on_device = True
    return value


class _SimulatingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = _get_name(function)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu") and _is_on_device(*args):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[function.__self__.__name__]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move_tensor(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return args[0]
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)

        tensors = _list_tensors([*args, *kwargs.values()])
        on_device = any(map(_is_on_device, tensors))
        if on_device:
            self._check_devices(name, args, tensors)
            if _is_sync(name, args, kwargs, _is_on_device) or (name == "copy_" and not _is_on_device(args[0])):
                _record(name)
        if name in _ANY_DEVICES:
            return function(*args, **kwargs)

        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            on_device = device.type == "cuda"
            kwargs["device"] = "cpu" if on_device else device
        elif name == "tensor" and not isinstance(args[0], Tensor):
            on_device = False
        kwargs.pop("pin_memory", None)
        result = function(*args, **kwargs)
        if name in _FACTORIES_WITH_DATA:
            is_upload = on_device and not any(map(_is_on_device, _list_tensors(args[name == "new_tensor" :])))
            if is_upload:
                _record(name, is_upload=True)
            if _is_on_device(result) != on_device:
                result = result.clone()
        return _mark_on_device(result) if on_device else result

    def _check_devices(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in _ANY_DEVICES | _FACTORIES_WITH_DATA:
            return
        if name in _INDEXING:  # host indices are valid, and so is a host value that is assigned to a slice
            if not _is_on_device(args[0]) and any(i.ndim and _is_on_device(i) for i in _list_tensors(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            if not any(index.ndim for index in _list_tensors(args[1])):
                return
            tensors = _list_tensors([args[0], *args[2:]])
            if not any(map(_is_on_device, tensors)):
                return
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__imul__")
        for index, tensor in enumerate(tensors):
            if not _is_on_device(tensor) and (tensor.ndim or (is_in_place and index == 0)):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")

    def _move_tensor(self, name, tensor, args, kwargs):
        on_device = _is_on_device(tensor)
        dtype = None
        if name in ("cuda", "cpu"):
            to_device = name == "cuda"
        elif args and isinstance(args[0], Tensor):
            to_device = _is_on_device(args[0])
            dtype = args[0].dtype
        else:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, _, _ = torch._C._nn._parse_to(*args, **options)
            if device is not None and device.type not in ("cpu", "cuda"):
                return tensor.to(*args, **kwargs)
            to_device = on_device if device is None else device.type == "cuda"
        if to_device != on_device and not kwargs.get("non_blocking"):
            _record(name, is_upload=to_device)
        result = tensor.to(
            dtype or tensor.dtype,
            copy=to_device != on_device or kwargs.get("copy", False),
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return _mark_on_device(result) if to_device else result
