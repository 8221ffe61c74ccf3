from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset, ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.registry import DefaultScope

from fsdet_ext.datasets.samplers import SeededDataset, UpdateSampler, split_batch
from fsdet_ext.errors import FsdetError


@pytest.mark.parametrize(
    ("world_size", "max_batch_size", "expected"),
    [(1, 4, (4, 4)), (2, 4, (4, 2)), (4, 4, (4, 1)), (8, 4, (2, 1)), (16, 4, (1, 1)), (1, 3, (2, 8))],
)
def test_a_batch_of_16_splits_into_batch_size_and_accumulation_steps(world_size, max_batch_size, expected):
    assert split_batch(16, world_size, max_batch_size) == expected


def test_a_device_count_that_does_not_divide_the_batch_is_rejected():
    with pytest.raises(FsdetError, match="1, 2, 4, 8, 16"):
        split_batch(16, 3, 4)


def draw_keys(is_portrait, seed, rank=0, world_size=1, start=0, updates=6):
    dataset = SimpleNamespace(sampling_probabilities=[1.0] * len(is_portrait), is_portrait=is_portrait)
    with mock.patch("fsdet_ext.datasets.samplers.get_dist_info", return_value=(rank, world_size)):
        sampler = UpdateSampler(dataset, 4, updates, seed)
    sampler.start = start
    return list(sampler)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(0, 99), st.sampled_from([2, 4]))
def test_ranks_and_resumed_runs_draw_from_one_sequence(is_portrait, seed, world_size):
    keys = draw_keys(is_portrait, seed)
    per_rank = 4 // world_size
    keys_by_rank = [draw_keys(is_portrait, seed, rank, world_size) for rank in range(world_size)]
    assert keys == [key for update in range(6) for rank in keys_by_rank for key in rank[update * per_rank :][:per_rank]]
    assert draw_keys(is_portrait, seed, start=4) == keys[16:]
    assert all(len({is_portrait[index] for index, _ in keys[start : start + 4]}) == 1 for start in range(0, 24, 4))
    assert len({sample_seed for _, sample_seed in keys}) == 24


def test_samples_of_a_rare_orientation_are_drawn_equally_often():
    counts = Counter(index for index, _ in draw_keys([True] + [False] * 9, 0, updates=100))
    assert len(counts) == 10
    assert max(counts.values()) - min(counts.values()) <= 4


def test_samples_are_drawn_with_their_sampling_probabilities():
    dataset = SimpleNamespace(sampling_probabilities=[1.0, 0.25], is_portrait=[False] * 2)
    counts = Counter(index for index, _ in UpdateSampler(dataset, 4, 250, 0))
    assert counts[1] == pytest.approx(200, abs=40)


def test_an_empty_dataset_is_rejected():
    with pytest.raises(FsdetError, match="empty"):
        UpdateSampler([], 4, 1, 0)


class TwoImageDataset(BaseDataset):
    def load_data_list(self):
        return [{"width": 4, "height": 3}, {"width": 3, "height": 4}]

    def get_cat_ids(self, idx):
        return [idx]


def test_sample_attributes_are_read_through_mmengines_wrappers():
    weighted = TwoImageDataset()
    weighted.sampling_probabilities = [1.0, 0.5]
    dataset = ConcatDataset([TwoImageDataset(), weighted])
    sampler = UpdateSampler(RepeatDataset(weighted, 2), 4, 1, 0)
    assert sampler.probabilities.tolist() == [1, 0.5, 1, 0.5]
    sampler = UpdateSampler(dataset, 4, 1, 0)
    assert sampler.probabilities.tolist() == [1, 1, 1, 0.5]
    assert sampler.is_portrait.tolist() == [False, True, False, True]
    sampler = UpdateSampler(ClassBalancedDataset(weighted, oversample_thr=2.0), 4, 1, 0)
    assert sampler.probabilities.tolist() == [1, 1, 0.5, 0.5]


def test_a_mosaic_sample_depends_only_on_its_index_and_seed(scenes):
    images = dict(
        type="VOCDataset",
        data_root=str(scenes),
        ann_file="VOC2007/ImageSets/Main/train.txt",
        data_prefix=dict(sub_data_root="VOC2007/"),
        metainfo=dict(classes=("disc", "square", "star", "moon")),
        pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")],
    )
    pipeline = [dict(type="Mosaic", img_scale=(48, 48)), dict(type="PackDetInputs")]
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = SeededDataset(DATASETS.build(dict(type="MultiImageMixDataset", dataset=images, pipeline=pipeline)))
    (index, seed), (_, other_seed) = UpdateSampler(dataset.dataset, 2, 1, 0)
    first, other, repeated = (dataset[index, key]["inputs"] for key in (seed, other_seed, seed))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
