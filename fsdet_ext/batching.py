"""Ordered, memory-bounded building blocks of batched inference.

The workers are threads: the libraries release the GIL, and threads need no start-up time or pickling.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

MAX_BUFFERED_PIXELS = 128_000_000  # per stage: 512 MB of Pillow's RGB images, or 61 frames of 1920x1080
_MAX_WORKERS = 8  # more would only contend with the main thread for the GIL
_MAX_PENDING_BATCHES = 8  # how far a rare input shape may hold back the results behind it


def map_ahead[Item, Output](
    function: Callable[[Item], Output],
    items: Iterable[Item],
    max_pending: int,
    count_pixels: Callable[[Output], int] | None = None,
    max_workers: int = _MAX_WORKERS,
) -> Generator[Output]:
    """Like `map`, with up to `max_pending` outputs computed ahead in threads; with 0, in the calling thread.

    `count_pixels` gives an output's size. The largest so far limits the pending outputs to MAX_BUFFERED_PIXELS.
    """
    if not max_pending:
        yield from map(function, items)
        return
    pending: deque[Future[Output]] = deque()
    pending_limit = 1 if count_pixels else max_pending
    max_pixel_count = 1
    executor = ThreadPoolExecutor(min(max_workers, os.cpu_count() or 1), thread_name_prefix="fsdet")
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            while len(pending) > pending_limit:
                output = pending.popleft().result()
                if count_pixels:
                    max_pixel_count = max(max_pixel_count, count_pixels(output))
                    pending_limit = max(1, min(max_pending, MAX_BUFFERED_PIXELS // max_pixel_count))
                yield output
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_batches[Item, Output](
    function: Callable[[list[Item]], Sequence[Output]],
    items: Iterable[Item],
    batch_size: int,
    count_pixels: Callable[[Item], int],
    get_group: Callable[[Item], Hashable] = lambda item: None,
) -> Generator[Output]:
    """Yield an output per item, in order. `function` gets up to `batch_size` items with the same `get_group`.

    A batch runs before it is full if too many items, or more than MAX_BUFFERED_PIXELS, wait for its first item.
    """
    groups: dict[Hashable, dict[int, Item]] = {}  # the group with the oldest item is first
    outputs: dict[int, Output] = {}
    pixel_counts: deque[int] = deque()  # of the items whose outputs have not been yielded
    next_index = 0

    def run_group(key: Hashable) -> Generator[Output]:
        nonlocal next_index
        batch = groups.pop(key)
        outputs.update(zip(batch, function(list(batch.values())), strict=True))
        while next_index in outputs:
            pixel_counts.popleft()
            yield outputs.pop(next_index)
            next_index += 1

    for index, item in enumerate(items):
        key = get_group(item)
        groups.setdefault(key, {})[index] = item
        pixel_counts.append(count_pixels(item))
        if len(groups[key]) == batch_size:
            yield from run_group(key)
        while len(pixel_counts) >= _MAX_PENDING_BATCHES * batch_size or sum(pixel_counts) > MAX_BUFFERED_PIXELS:
            yield from run_group(next(iter(groups)))
    while groups:
        yield from run_group(next(iter(groups)))
