"""Progress bars on standard error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.markup import escape


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    yield from progress.track(items, escape(description), total, console=Console(stderr=True))


@contextmanager
def track_steps(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Yield a function to call after each step. It takes the step's size, by default 1.

    Without a `total`, it shows the number of steps and the elapsed time.
    """
    columns = () if total is not None else ("{task.description} {task.completed:.0f}", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda size=1: bar.advance(task, size)
