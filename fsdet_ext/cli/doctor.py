"""Check versions, ops and devices, and print the fix for each problem."""

import argparse
import importlib
import platform
import shlex
import shutil
import tempfile
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import get_cache_directory
from fsdet_ext.installation import find_missing_training_packages
from fsdet_ext.version import __version__

_RUNTIME_MODULES = (
    "av",
    "cv2",
    "filelock",
    "hotcoco",
    "jinja2",
    "matplotlib",
    "PIL",
    "pillow_heif",
    "platformdirs",
    "rich",
    "tenacity",
    "yaml",
)
_REINSTALL_MMCV = "pip uninstall -y mmcv mmcv-lite && pip install 'mmcv-lite>=2.1,<2.2'"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The subcommand has no arguments."""


def run(args: argparse.Namespace) -> int:
    print(f"fsdet-ext {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    is_runtime_only = bool(find_missing_training_packages() and find_spec("onnxruntime"))
    if is_runtime_only:
        print("This installation runs only .onnx models. For the rest, install fsdet-ext without --no-deps.")
    failed: set[str] = set()
    for name, check, dependencies, fix in _RUNTIME_CHECKS if is_runtime_only else _CHECKS:
        if failed_dependencies := failed.intersection(dependencies):
            failed.add(name)
            print(f"skipped  {name}: fix {', '.join(sorted(failed_dependencies))} first")
            continue
        try:
            print(f"ok       {name}: {check()}")
        except Exception as error:  # a broken installation can raise anything
            failed.add(name)
            cause = error if isinstance(error, FsdetError) else f"{type(error).__name__}: {error}\n         Fix: {fix}"
            print(f"PROBLEM  {name}: {cause}")
    print("Run `fsdet doctor` again after each fix." if failed else "No problems found.")
    return int(bool(failed))


def _get_installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_packages() -> str:
    from packaging.requirements import Requirement

    installed = []
    unmet = {}
    for requirement in map(Requirement, metadata.requires("fsdet-ext") or ()):
        if requirement.marker is not None:
            continue
        name = requirement.name
        if name == "mmcv-lite" and not _get_installed_version(name):
            name = "mmcv"
        version = _get_installed_version(name)
        installed.append(f"{name} {version}")
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            unmet[str(requirement)] = version or "none"
    if unmet:
        causes = "; ".join(
            f"{requirement} is required, {version} is installed" for requirement, version in unmet.items()
        )
        raise FsdetError(f"{causes}\n         Fix: pip install {shlex.join(unmet)}")
    return ", ".join(installed)


def _check_torch() -> str:
    import torch

    return f"{torch.__version__}, {torch.get_num_threads()} threads"


def _check_torchvision() -> str:
    import torch
    import torchvision

    torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
    return f"{torchvision.__version__}, its ops load"


def _check_opencv() -> str:
    from fsdet_ext.compat.opencv import cv2

    return cv2.__version__


def _check_mmcv() -> str:
    import mmcv.ops
    import torch

    from fsdet_ext.compat import mmcv_ext
    from fsdet_ext.engine.precision import get_default_device

    device = get_default_device()
    rois = torch.tensor([[0.0, 0, 0, 4, 4], [0, 0, 0, 4, 3]], device=device)
    _, kept_indices = mmcv.ops.nms(rois[:, 1:].contiguous(), torch.tensor([0.4, 0.9], device=device), 0.5)
    pooled = mmcv.ops.roi_align(torch.ones(1, 1, 4, 4, device=device), rois, 2)
    if kept_indices.tolist() != [1] or not torch.allclose(pooled, torch.ones_like(pooled)):
        raise RuntimeError("NMS or RoIAlign gives a wrong result")
    implementation = "compiled mmcv" if mmcv_ext.is_compiled() else "torchvision; other ops need compiled mmcv"
    return f"{mmcv.__version__}, NMS and RoIAlign from {implementation}"


def _check_mmdet() -> str:
    importlib.import_module("fsdet_ext.det")
    return f"{metadata.version('mmdet')} imports, and the components are registered"


def _check_device() -> str:
    import torch

    from fsdet_ext.engine.precision import choose_precision, get_default_device

    device = get_default_device()
    precision = choose_precision("auto", device)
    if device.type == "cuda":
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {precision}"
    driver_note = "; there is an NVIDIA driver, but this PyTorch finds no GPU" if shutil.which("nvidia-smi") else ""
    return f"CPU, {precision}{driver_note}"


def _check_onnxruntime() -> str:
    if not find_spec("onnxruntime"):
        return "not installed; only `fsdet export` and .onnx models need it"

    from fsdet_ext.compat.onnx_runtime import onnxruntime
    from fsdet_ext.deploy.runtime.providers import list_devices

    return f"{onnxruntime.__version__}, devices: {', '.join(list_devices())}"


def _check_runtime_modules() -> str:
    return f"{', '.join(importlib.import_module(name).__name__ for name in _RUNTIME_MODULES)} import"


def _check_cache() -> str:
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory):
        return f"{directory}, {shutil.disk_usage(directory).free / 1e9:.0f} GB free"


type _Check = tuple[str, Callable[[], str], tuple[str, ...], str]  # name, check, the checks that it depends on, fix

_ONNXRUNTIME_CHECK: _Check = ("onnxruntime", _check_onnxruntime, (), "pip install --force-reinstall onnxruntime")
_RUNTIME_CHECKS: tuple[_Check, ...] = (
    ("packages", _check_runtime_modules, (), "pip install --group runtime (in a checkout of fsdet_ext)"),
    _ONNXRUNTIME_CHECK,
)
_CHECKS: tuple[_Check, ...] = (
    ("packages", _check_packages, (), "pip install . (in a checkout of fsdet_ext)"),
    ("torch", _check_torch, (), "pip install --upgrade torch torchvision"),
    (
        "torchvision",
        _check_torchvision,
        ("torch",),
        "pip install --force-reinstall torch torchvision (versions must match)",
    ),
    ("opencv", _check_opencv, (), "pip install --force-reinstall opencv-python"),
    ("mmcv", _check_mmcv, ("torchvision", "opencv"), f"{_REINSTALL_MMCV} (compiled ops match one PyTorch version)"),
    ("mmdet", _check_mmdet, ("mmcv",), "pip install --force-reinstall --no-deps 'mmdet==3.3.*' 'mmengine==0.10.*'"),
    ("device", _check_device, ("mmdet",), "install the PyTorch build for your driver: https://pytorch.org/get-started"),
    _ONNXRUNTIME_CHECK,
    ("cache", _check_cache, (), "set FSDET_CACHE to a directory that you can write to"),
)
