from contextlib import closing

import torch

from fsdet_ext.engine import tensor_store


def test_tensors_beyond_the_limit_are_read_back_from_a_file_that_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_store, "MAX_RESIDENT_BYTES", 100)
    tensors = [torch.rand(2, 3, index + 1).permute(2, 0, 1) for index in range(6)]
    with closing(tensor_store.TensorStore(tmp_path)) as store:
        loaders = [store.add(tensor) for tensor in tensors]
        load_rounded = store.add(tensors[5], as_half=True)
        assert store.resident_bytes == 72
        assert all(load().equal(tensor) for load, tensor in zip(loaders[::-1], tensors[::-1], strict=True))
        assert load_rounded().equal(tensors[5].half().float())
    assert not list(tmp_path.iterdir())
