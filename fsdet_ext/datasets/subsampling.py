"""Deterministic subsampling."""

from collections.abc import Sequence


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return `min(max_count, len(items))` evenly spaced items in their original order, starting with the first."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
