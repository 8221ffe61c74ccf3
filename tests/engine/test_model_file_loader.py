import pytest
import torch
from mmengine.runner import CheckpointLoader
from safetensors.torch import load_file, save_file

from fsdet_ext.engine.model_file import StoredModel, write_model_file
from fsdet_ext.errors import FsdetError


def test_a_model_file_loads_as_a_checkpoint_unless_it_is_corrupt(tmp_path):
    path = tmp_path / "model.safetensors"
    write_model_file(path, StoredModel({"weight": torch.ones(2)}, {"classes": ["dent", "划痕"]}))
    checkpoint = CheckpointLoader.load_checkpoint(str(path), "cpu")
    assert checkpoint["state_dict"]["weight"].tolist() == [1, 1]
    assert checkpoint["meta"]["dataset_meta"]["classes"] == ["dent", "划痕"]
    for content in (path.read_bytes()[:-1] + b"\0", path.read_bytes()[:-3]):
        path.write_bytes(content)
        with pytest.raises(FsdetError, match=r"model\.safetensors"):
            CheckpointLoader.load_checkpoint(str(path), "cpu")


def test_other_safetensors_files_keep_their_loader(tmp_path, monkeypatch):
    path = str(tmp_path / "other.safetensors")
    with pytest.raises(FileNotFoundError):
        CheckpointLoader.load_checkpoint(path)
    save_file({"weight": torch.ones(2)}, path)
    monkeypatch.setitem(CheckpointLoader._schemes, "", lambda filename, map_location: load_file(filename))
    assert list(CheckpointLoader.load_checkpoint(path)) == ["weight"]
