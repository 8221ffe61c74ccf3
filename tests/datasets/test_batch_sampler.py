from mmengine.dataset import DefaultSampler

from fsdet_ext.datasets.batch_sampler import SameSizeBatchSampler


class SizedImages(list):
    def get_data_info(self, index):
        return {"width": self[index], "height": 10}


def list_batches(monkeypatch, rank, world_size):
    monkeypatch.setattr("mmengine.dataset.sampler.get_dist_info", lambda: (rank, world_size))
    sampler = DefaultSampler(SizedImages([20, 10, 20, 10, 10, 30, 10]), shuffle=False, seed=0)
    return list(SameSizeBatchSampler(sampler, batch_size=3))


def test_a_batch_has_one_image_size(monkeypatch):
    assert list_batches(monkeypatch, 0, 1) == [[1, 3, 4], [6], [0, 2], [5]]


def test_the_duplicate_that_pads_the_ranks_comes_last(monkeypatch):
    """mmengine interleaves the ranks' results, and truncates them to the data set's length."""
    assert list_batches(monkeypatch, 0, 2) == [[1, 4], [0], [5]]
    assert list_batches(monkeypatch, 1, 2) == [[3, 6], [2], [1]]
