"""Even subsampling."""

import pytest

from fsdet_ext.datasets.subsampling import subsample_evenly


@pytest.mark.parametrize(
    ("item_count", "max_count", "expected"),
    [(10, 4, [0, 2, 5, 7]), (6, 3, [0, 2, 4]), (3, 5, [0, 1, 2]), (3, 1, [0]), (3, 0, []), (0, 3, [])],
)
def test_subsample_evenly(item_count, max_count, expected):
    assert subsample_evenly(range(item_count), max_count) == expected
