"""Seeded N-way K-shot episodes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.errors import FsdetError, format_list

type IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class Episodes:
    """Indices into a list of images that is ordered by class."""

    support: IntArray  # (episodes, ways, shots)
    query: IntArray  # (episodes, ways, queries)

    def __len__(self) -> int:
        return len(self.support)

    def __getitem__(self, rows: slice) -> "Episodes":
        return Episodes(self.support[rows], self.query[rows])


class EpisodeSampler:
    """`class_sizes` maps class names to image counts. `role` names the set in error messages, such as "training"."""

    def __init__(self, class_sizes: Mapping[str, int], way: int, shot: int, queries: int, role: str = "input") -> None:
        if way < 2 or shot < 1 or queries < 1:
            raise FsdetError(f"An episode needs way >= 2, shot >= 1 and queries >= 1, not {way}, {shot} and {queries}.")
        if len(class_sizes) < way:
            raise FsdetError(
                f"{way}-way episodes need {way} classes, and the {role} set has only {format_list(class_sizes)}."
            )
        small_classes = [f"{name!r} ({size})" for name, size in class_sizes.items() if size < shot + queries]
        if small_classes:
            raise FsdetError(
                f"shot={shot} and queries={queries} need {shot + queries} images per class. The {role} set has fewer "
                f"for {format_list(small_classes)}. Add images, or lower shot or queries."
            )
        self.class_sizes = np.array(list(class_sizes.values()))
        self.way = way
        self.shot = shot
        self.queries = queries

    def draw(self, count: int, seed: int) -> Episodes:
        """Return `count` episodes that depend only on `seed`. A shorter draw is a prefix of a longer one."""
        uniform = np.random.default_rng(seed).random((count, self.way, 1 + self.shot + self.queries))
        labels = _sample_without_replacement(uniform[:, :, 0], np.array(len(self.class_sizes)))
        class_offsets = (self.class_sizes.cumsum() - self.class_sizes)[labels, None]
        indices = class_offsets + _sample_without_replacement(uniform[:, :, 1:], self.class_sizes[labels, None])
        return Episodes(indices[:, :, : self.shot], indices[:, :, self.shot :])


def _sample_without_replacement(uniform: NDArray[np.float64], population_size: IntArray) -> IntArray:
    """Map `uniform` to integers below `population_size` that are distinct along the last axis (a Lehmer code)."""
    samples = (uniform * (population_size - np.arange(uniform.shape[-1]))).astype(np.int64)
    for index in reversed(range(samples.shape[-1] - 1)):
        samples[..., index + 1 :] += samples[..., index + 1 :] >= samples[..., index, None]
    return samples
