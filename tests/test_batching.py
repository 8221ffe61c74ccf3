import threading
from itertools import count, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.batching import MAX_BUFFERED_PIXELS, map_ahead, map_batches


@given(st.lists(st.sampled_from("aaaaaabbc"), max_size=80), st.integers(1, 4))
def test_batches_hold_one_group_and_outputs_keep_their_order(groups, batch_size):
    def check_batch(batch):
        assert len(batch) <= batch_size
        assert len({group for _, group in batch}) == 1
        return [index for index, _ in batch]

    outputs = map_batches(check_batch, enumerate(groups), batch_size, lambda item: 1, lambda item: item[1])
    assert list(outputs) == list(range(len(groups)))


def test_interleaved_groups_fill_their_batches():
    outputs = map_batches(lambda batch: [batch] * len(batch), "abababa", 3, len, str)
    assert ["".join(batch) for batch in outputs] == ["aaa", "bbb"] * 3 + ["a"]


@pytest.mark.parametrize(("pixel_count", "expected_read_count"), [(1, 32), (MAX_BUFFERED_PIXELS // 2, 3)])
def test_a_rare_group_holds_back_a_bounded_number_of_items(pixel_count, expected_read_count):
    items = count()
    assert next(map_batches(list, items, 4, lambda item: pixel_count, bool)) == 0
    assert next(items) == expected_read_count


def test_map_ahead_runs_in_parallel_and_keeps_the_order(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    second_is_done = threading.Event()

    def finish_out_of_order(index):
        if index == 0:
            assert second_is_done.wait(timeout=30)
        second_is_done.set()
        return index

    assert list(map_ahead(finish_out_of_order, range(5), 2)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("pixel_count", "expected_pending_count"), [(1, 10), (MAX_BUFFERED_PIXELS // 3, 3)])
def test_map_ahead_is_bounded_and_stops_its_threads(pixel_count, expected_pending_count):
    threads = set(threading.enumerate())
    items = count()
    outputs = map_ahead(abs, items, 10, lambda output: pixel_count)
    assert list(islice(outputs, 5)) == [0, 1, 2, 3, 4]
    outputs.close()
    assert next(items) == 5 + expected_pending_count
    assert set(threading.enumerate()) <= threads


def test_map_ahead_raises_an_error_at_its_position():
    outputs = map_ahead(int, "12x4", 4)
    assert list(islice(outputs, 2)) == [1, 2]
    with pytest.raises(ValueError, match="x"):
        next(outputs)
