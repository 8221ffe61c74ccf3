"""The inputs, the timer and the result type of all rows."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple, Required, TypedDict

import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from fsdet_ext.data.scenes import SHAPES, write_scenes
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.engine.precision import choose_precision
from fsdet_ext.structures.annotations import ImageRecord

_GENERATED_IMAGE_COUNT = 40
_GENERATED_IMAGE_SIZE = (500, 375)  # VOC's most common size


class Row(TypedDict, total=False):
    """Times are in seconds, and per image in a row that has a `batch_size`."""

    ours_s: Required[float]  # at the device's default precision
    ours_fp32_s: float
    baseline: str
    baseline_s: float
    baseline_amp_s: float
    batch_size: int
    precision: str
    details: Mapping[str, object]  # the settings, and the differences between our results and the baseline's
    notes: Sequence[str]  # further lines to print
    images_per_s: float
    ratio: float  # baseline_s / ours_s
    ratio_fp32: float  # baseline_s / ours_fp32_s
    ratio_amp: float  # baseline_amp_s / ours_s


class Timing[T](NamedTuple):
    seconds: float
    result: T


@dataclass(frozen=True)
class Setup:
    device: torch.device
    temporary_directory: Path
    data_root: Path | None = None
    trained_model_path: Path | None = None
    is_smoke_test: bool = False
    exported_models: Sequence[Sequence[Path]] = ()  # each an ONNX file and a directory of its images
    peer_directory: Path | None = None
    thread_count: int = 1  # of onnxruntime

    @property
    def precision(self) -> str:
        return choose_precision("auto", self.device)

    def choose_count(self, cpu: int, cuda: int, smoke: int = 1) -> int:
        """Return the amount of work, such as a number of rounds, for this device."""
        if self.is_smoke_test:
            return smoke
        return cuda if self.device.type == "cuda" else cpu

    @cached_property
    def records(self) -> list[ImageRecord]:
        """VOC's `val`, or else generated scenes, with absolute paths."""
        root = self.data_root / "VOCdevkit" if self.data_root else self.temporary_directory
        if not self.data_root:
            write_scenes(root, {"val": [list(SHAPES)] * _GENERATED_IMAGE_COUNT}, _GENERATED_IMAGE_SIZE)
        return [
            replace(record, path=str(root.resolve() / record.path)) for record in VocData(root).read_set("2007/val")
        ]

    def take_records(self, count: int) -> list[ImageRecord]:
        """Return the first `count` records, repeated if there are fewer."""
        return list(islice(cycle(self.records), count))


def initialize_mmdet() -> None:
    init_default_scope("mmdet")
    MMLogger.get_current_instance().setLevel("WARNING")  # `init_weights` would log every weight
    torch.manual_seed(0)


@torch.no_grad()
def time_alternately[T](functions: Mapping[str, Callable[[], T]], round_count: int) -> dict[str, Timing[T]]:
    """Return each function's median time and last result. With three rounds or more, the median excludes warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    results = {}
    for _ in range(round_count):
        for name, function in functions.items():
            _synchronize()
            start_time = time.perf_counter()
            results[name] = function()
            _synchronize()
            seconds[name].append(time.perf_counter() - start_time)
    return {name: Timing(median(seconds[name]), results[name]) for name in functions}


def check_difference(quantity: str, difference: float, tolerance: float) -> float:
    """Return `difference`, or raise if it exceeds `tolerance` or is NaN."""
    if not difference <= tolerance:
        raise RuntimeError(f"Ours and the baseline differ in {quantity} by {difference:.3g} (tolerance {tolerance}).")
    return float(difference)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
