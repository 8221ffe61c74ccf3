import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

from fsdet_ext.compat import checkpoint_loader
from fsdet_ext.engine.process_state import preserve_process_state
from fsdet_ext.engine.stock_runner import build_stock_runner
from fsdet_ext.errors import FsdetError


class PickledCall:
    def __init__(self, function, arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def save_and_load(tmp_path):
    def run(checkpoint):
        torch.save(checkpoint, tmp_path / "checkpoint.pth")
        return CheckpointLoader.load_checkpoint(str(tmp_path / "checkpoint.pth"))

    return run


def test_the_stock_runners_checkpoint_loads_completely(save_and_load):
    meta = {"config": "a = 1", "iter": 7}
    loaded = save_and_load({"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(2), "meta": meta})
    assert (loaded["log"].statistics("mean"), loaded["best"], loaded["meta"]) == (2, 2, meta)


@pytest.mark.filterwarnings("ignore:Environment variable")
def test_the_callers_opt_out_of_safe_loading_applies_only_to_mmengine(save_and_load, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    checkpoint = {"args": Namespace(lr=0.1), "cfg": ConfigDict(depth=50)}
    assert save_and_load(checkpoint) == checkpoint
    with pytest.raises(FsdetError, match="not safe"):
        checkpoint_loader.load_checkpoint(tmp_path / "checkpoint.pth")


def test_the_callers_safe_globals_apply_and_stay(save_and_load, tmp_path):
    with torch.serialization.safe_globals([Namespace, np.ndarray, np.dtype]):
        expected = set(torch.serialization.get_safe_globals())
        assert save_and_load({"args": Namespace(lr=0.1)})["args"].lr == 0.1
        checkpoint_loader.load_checkpoint(tmp_path / "checkpoint.pth")
        assert set(torch.serialization.get_safe_globals()) == expected


def test_the_callers_loader_stays_registered(monkeypatch):
    monkeypatch.setattr(CheckpointLoader, "_schemes", {"": lambda filename, map_location: {"from": filename}})
    checkpoint_loader.install()
    assert CheckpointLoader.load_checkpoint("custom.bin") == {"from": "custom.bin"}


def test_a_checkpoint_cannot_call_a_function(save_and_load, tmp_path):
    marker = tmp_path / "marker"
    for call in (PickledCall(open, (str(marker), "w")), PickledCall(getattr, (HistoryBuffer, "__init__"))):
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            save_and_load({"state_dict": call})
        with pytest.raises(FsdetError, match="not safe"):
            checkpoint_loader.load_checkpoint(tmp_path / "checkpoint.pth")
    assert not marker.exists()


def test_a_commands_runner_gets_no_config_text_to_execute(tmp_path):
    torch.save({"state_dict": {}, "meta": {"config": "1 / 0", "iter": 7}}, tmp_path / "checkpoint.pth")
    (tmp_path / "config.py").write_text(f"model = dict(type='BaseDataPreprocessor')\nwork_dir = {str(tmp_path)!r}")
    with preserve_process_state():
        runner = build_stock_runner(Config.fromfile(tmp_path / "config.py"))
    assert runner.load_checkpoint(str(tmp_path / "checkpoint.pth"))["meta"] == {"iter": 7}
