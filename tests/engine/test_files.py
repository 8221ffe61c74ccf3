import hashlib
import json
import struct

import pytest
import timm
import torch
from mmdet.models import ResLayer, ResNet
from safetensors.torch import save_file

from fsdet_ext.engine.checkpoints import read_checkpoint, read_stored_model
from fsdet_ext.engine.model_file import StoredModel, write_model_file
from fsdet_ext.engine.pretrained import load_pretrained
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def write_version_1_file(path, **changes):
    """Write a model file from the specification in docs/files.md."""
    checksum = hashlib.sha256(b"w" + struct.pack("<2f", 1, 2)).hexdigest()
    header = {"format": "fsdet_ext.model", "format_version": 1, "sha256": checksum, "classes": ["划痕"], **changes}
    save_file({"w": torch.tensor([1.0, 2.0])}, path, metadata={"fsdet_ext": json.dumps(header)})
    return path


def test_model_file_version_1_stays_readable(tmp_path):
    model = read_stored_model(write_version_1_file(tmp_path / "m.safetensors"))
    assert model.info == {"classes": ["划痕"]}
    assert model.state["w"].tolist() == [1, 2]


def test_checkpoint_version_1_migrates_its_optimizer_state_and_best_weights(tmp_path):
    meta = {"format": "fsdet_ext.checkpoint", "format_version": 1, "iter": 3, "info": {"classes": ["a"]}}
    state = {"w": torch.ones(1)}
    mean, square = torch.tensor([[2.0], [4.0]])
    optimizer_state = {0: dict(steps=3, mean=mean), 1: dict(steps=3, mean=mean, square=square), 2: dict(step=3)}
    best = {"accuracy": 50.0, "iteration": 2, "state": state}
    path = tmp_path / "iter_3.pth"
    torch.save({"meta": meta, "state_dict": state, "optimizer": {"state": optimizer_state}, "best": best}, path)
    checkpoint = read_checkpoint(path)
    expected = {0: dict(exp_avg=2), 1: dict(step=3, exp_avg=2, exp_avg_sq=4), 2: dict(step=3)}
    assert checkpoint["optimizer"]["state"] == expected
    assert checkpoint["best"] == {"score": 50.0, "iteration": 2, "state": state}
    assert read_stored_model(path).info == {"classes": ["a"]}


def test_a_model_file_has_the_default_permissions(tmp_path):
    write_model_file(tmp_path / "m.safetensors", StoredModel({"w": torch.ones(1)}, {}))
    (tmp_path / "other").touch()
    assert (tmp_path / "m.safetensors").stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "checksum"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "not a file of the format"),
        (lambda path: write_version_1_file(path, format_version=4), "Upgrade"),
        (lambda path: path.unlink(), "no model file"),
    ],
)
def test_corrupt_foreign_and_newer_model_files_are_rejected(tmp_path, corrupt, cause):
    path = write_version_1_file(tmp_path / "m.safetensors")
    corrupt(path)
    with pytest.raises(FsdetError, match=cause):
        read_stored_model(path)


def test_timm_weights_load_into_backbone_and_res5_or_are_rejected(tmp_path):
    source = timm.create_model("resnet34", zero_init_last=False).eval()
    weights = str(tmp_path / "resnet34.safetensors")
    save_file(source.state_dict(), weights)
    backbone = ResNet(34, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(2,))
    res5 = ResLayer(34)
    for module in (backbone, res5):
        load_pretrained(module, weights)
        module.eval()
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(res5(backbone(images)[0]), source.forward_features(images))
    for depth in (18, 50):
        with pytest.raises(FsdetError, match="do not fit"):
            load_pretrained(ResLayer(depth), weights)
    with pytest.raises(FsdetError, match="neither a file nor"):
        load_pretrained(res5, "resnet34.no_such_tag")
