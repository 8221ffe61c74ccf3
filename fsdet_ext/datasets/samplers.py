"""One seeded sequence of training samples, which is the same for any number of ranks and loader workers."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from mmengine.dataset import ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.dist import get_dist_info
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import Dataset, Sampler

from fsdet_ext.errors import FsdetError


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def seed_host_generators(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and PyTorch's CPU backend."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def split_batch(effective_batch: int, world_size: int, max_batch_size: int) -> tuple[int, int]:
    """Return the batch size and the number of accumulation steps per device."""
    if effective_batch < 1 or max_batch_size < 1:
        raise FsdetError("train_cfg.effective_batch and train_dataloader.batch_size must be 1 or more.")
    if effective_batch % world_size:
        divisors = ", ".join(str(n) for n in range(1, effective_batch + 1) if effective_batch % n == 0)
        raise FsdetError(
            f"train_cfg.effective_batch={effective_batch} is not divisible by the device count, {world_size}. "
            f"Valid device counts: {divisors}."
        )
    samples_per_rank = effective_batch // world_size
    batch_size = max(n for n in range(1, min(max_batch_size, samples_per_rank) + 1) if samples_per_rank % n == 0)
    return batch_size, samples_per_rank // batch_size


class SeededDataset(Dataset[Any]):
    """Takes UpdateSampler's (index, seed) pairs: seeds the global generators, then returns `dataset[index]`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: tuple[int, int]) -> Any:
        index, seed = key
        seed_host_generators(seed)
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        """Hooks read attributes such as `metainfo`. Special methods, such as `__getitems__`, must not bypass this."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


@DATA_SAMPLERS.register_module()
class UpdateSampler(Sampler[tuple[int, int]]):
    """Yields this rank's (sample index, augmentation seed) pairs for the updates from `start` to `updates`.

    The data set, or one inside mmengine's wrappers, may have two attributes with one value per sample:
    `sampling_probabilities`, with which a sample is included in each epoch, and `is_portrait`. The samples of an
    update have the same orientation, which minimizes padding.
    """

    def __init__(self, dataset: Any, effective_batch: int, updates: int, seed: int) -> None:
        self.probabilities = _read_sample_attribute(dataset, "sampling_probabilities")
        self.is_portrait = _read_sample_attribute(dataset, "is_portrait")
        if updates and not self.probabilities.any():
            raise FsdetError("The training data set is empty. Check its annotations and its `filter_cfg`.")
        self.effective_batch = effective_batch
        self.updates = updates
        self.seed = seed
        self.rank, world_size = get_dist_info()
        self.samples_per_rank = effective_batch // world_size
        self.start = 0

    def __len__(self) -> int:
        return self.updates * self.samples_per_rank

    def __iter__(self) -> Iterator[tuple[int, int]]:
        positions = range(self.rank * self.samples_per_rank, (self.rank + 1) * self.samples_per_rank)
        for update, batch in enumerate(islice(self._generate_batches(), self.start, self.updates), self.start):
            for position in positions:
                yield batch[position], derive_seed(self.seed, update, position)

    def _generate_batches(self) -> Iterator[list[int]]:
        buckets = defaultdict(list)
        for epoch in count():
            rng = np.random.default_rng([self.seed, epoch])
            order = rng.permutation(len(self.probabilities))
            for index in order[rng.random(len(order)) < self.probabilities[order]].tolist():
                orientation = self.is_portrait[index]
                buckets[orientation].append(index)
                if len(buckets[orientation]) == self.effective_batch:
                    yield buckets.pop(orientation)


def _read_sample_attribute(dataset: Any, name: str) -> np.ndarray:
    """Return the per-sample attribute `name`, of the data set or of those that it wraps, or else its default."""
    if hasattr(dataset, name):
        return np.asarray(getattr(dataset, name))
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_read_sample_attribute(child, name) for child in dataset.datasets])
    if isinstance(dataset, RepeatDataset):
        return np.tile(_read_sample_attribute(dataset.dataset, name), dataset.times)
    if isinstance(dataset, ClassBalancedDataset):
        return _read_sample_attribute(dataset.dataset, name)[dataset.repeat_indices]
    if hasattr(dataset, "update_skip_type_keys"):  # mmdet's MultiImageMixDataset, which this module cannot import
        return _read_sample_attribute(dataset.dataset, name)
    if name == "sampling_probabilities":
        return np.ones(len(dataset))
    if not hasattr(dataset, "get_data_info"):
        return np.zeros(len(dataset), dtype=bool)
    infos = map(dataset.get_data_info, range(len(dataset)))
    return np.array([info.get("height", 0) > info.get("width", 0) for info in infos], dtype=bool)
