"""The wall-clock limit of a `fit`, and the measurement of a training step's duration."""

import math
import time
from collections.abc import Callable
from numbers import Real

from fsdet_ext.errors import FsdetError

_TIMED_STEP_COUNT = 4  # the first includes one-time setup, and is not counted


class TimeBudget:
    """Starts when it is created. `seconds` is None for no limit, and `fraction` of it is this budget."""

    def __init__(self, seconds: float | None = None, fraction: float = 1.0) -> None:
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf
        ):
            raise FsdetError(f"time_budget must be a positive number of seconds, not {seconds!r}.")
        self.seconds = None if seconds is None else seconds * fraction
        self._start_time = time.monotonic()

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def get_remaining_seconds(self) -> float:
        return math.inf if self.seconds is None else max(0.0, self.seconds - self.get_elapsed_seconds())


def measure_step_seconds(train: Callable[[int, Callable[[], None]], object]) -> float:
    """Return the duration of one step of `train(iterations, step_callback)`, from a few steps."""
    times: list[float] = []
    train(_TIMED_STEP_COUNT, lambda: times.append(time.monotonic()))
    return (times[-1] - times[0]) / (len(times) - 1)


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
