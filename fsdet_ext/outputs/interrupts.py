"""Ctrl-C and SIGTERM: treating them alike, and deferring them while several files are updated together."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Deliver a SIGINT or SIGTERM that arrives within the block at the end of the block."""
    received: list[int] = []
    try:
        with _handle_signals(_STOP_SIGNALS, lambda signal_number, frame: received.append(signal_number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Within the block, SIGTERM raises KeyboardInterrupt, so that a service manager's stop closes the files."""
    with _handle_signals((signal.SIGTERM,), signal.default_int_handler):
        yield


@contextmanager
def stop_on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """Within the block, the first SIGINT or SIGTERM calls `stop`, and any further one raises KeyboardInterrupt."""
    was_called = False

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_called
        if was_called:
            raise KeyboardInterrupt
        was_called = True
        stop()

    with _handle_signals(_STOP_SIGNALS, handle_signal):
        yield


@contextmanager
def _handle_signals(
    signal_numbers: tuple[signal.Signals, ...], handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    """Only the main thread receives signals, and a handler that was set outside Python cannot be restored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers if is_main_thread}
    previous_handlers = {number: previous for number, previous in previous_handlers.items() if previous is not None}
    try:
        for number in previous_handlers:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
