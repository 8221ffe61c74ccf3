"""Test batches without padding between images."""

from collections.abc import Iterator
from itertools import batched, groupby

from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import Sampler


@DATA_SAMPLERS.register_module()
class SameSizeBatchSampler(Sampler[list[int]]):
    """Batches only images of one size, since padding an image to its batch's size would change its detections.

    The indices of `sampler` are taken as ranks in the order of image size. The ranks' results therefore still
    interleave as mmengine's evaluator expects.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int) -> None:
        infos = map(sampler.dataset.get_data_info, range(len(sampler.dataset)))
        sizes = [(info["width"], info["height"]) for info in infos]
        order = sorted(range(len(sizes)), key=sizes.__getitem__)
        self.sampler = sampler
        self.batch_size = batch_size
        self._batches = [
            list(batch)
            for _, indices in groupby(map(order.__getitem__, sampler), sizes.__getitem__)
            for batch in batched(indices, batch_size)
        ]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)
