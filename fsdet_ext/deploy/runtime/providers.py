"""The choice of onnxruntime's execution provider from `device`."""

from fsdet_ext.compat.onnx_runtime import onnxruntime
from fsdet_ext.errors import FsdetError

type Provider = tuple[str, dict[str, str]]  # its name and its options

_SUFFIX = "ExecutionProvider"
_REMOTE_DEVICES = ("azure",)
_ON_REQUEST_DEVICES = ("tensorrt", "nvtensorrtrtx")  # they build an engine per image size, which takes minutes


def format_device(provider_name: str) -> str:
    return provider_name.removesuffix(_SUFFIX).lower()


def list_devices() -> dict[str, str]:
    """Return the installed local providers by device name, in onnxruntime's order of preference."""
    providers = {format_device(name): name for name in onnxruntime.get_available_providers()}
    return {device: name for device, name in providers.items() if device not in _REMOTE_DEVICES}


def choose_providers(device: str | None) -> list[Provider]:
    """`device` is a provider's name with or without its suffix, such as "cuda", optionally followed by ":INDEX"."""
    providers = list_devices()
    if device is None:
        return [(name, {}) for key, name in providers.items() if key not in _ON_REQUEST_DEVICES]
    name, separator, index = str(device).partition(":")
    if format_device(name) not in providers or (separator and not index.isdecimal()):
        raise FsdetError(
            f"The device {device!r} is not available in onnxruntime. Available devices: {', '.join(providers)}. "
            "Other builds add more, such as onnxruntime-gpu for cuda."
        )
    return [(providers[format_device(name)], {"device_id": index} if separator else {})]
