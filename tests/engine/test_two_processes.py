import os
import subprocess
import sys

import pytest
import torch

from fsdet_ext.engine.checkpoints import read_checkpoint

MOSAIC_CONFIG = """
_base_ = {base!r}
images = dict(type="BoxListDataset", pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")])
train_dataloader = dict(num_workers={worker_count}, dataset=dict(
    _delete_=True,
    type="MultiImageMixDataset",
    dataset=dict(type="RepeatDataset", times=2, dataset=images),
    pipeline=[dict(type="Mosaic", img_scale=(48, 32)), dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")],
))
custom_hooks = [*_base_.custom_hooks, dict(type="EMAHook", momentum=0.25)]
val_cfg = dict(type="ValLoop")
train_cfg = dict(val_interval=2)
default_hooks = dict(checkpoint=dict(save_best="fsdet/novel_AP50", rule="greater"))
"""


@pytest.mark.slow
def test_two_processes_and_a_resumed_run_equal_one_run_with_mosaic_ema_and_validation(
    fsdet, tiny_config, repo, tmp_path
):
    for name, worker_count in (("one", 0), ("two", 1)):
        (tmp_path / f"{name}.py").write_text(MOSAIC_CONFIG.format(base=str(tiny_config), worker_count=worker_count))
    fsdet("train", tmp_path / "one.py", "--work-dir", tmp_path / "one")
    command = ["tools/dist_train.sh", tmp_path / "two.py", "2", "--work-dir", tmp_path / "two"]
    subprocess.run(command, check=True, cwd=repo, timeout=400, env=os.environ | {"PYTHON": sys.executable})
    for name in ("iter_4.pth", "best_checkpoint.pth"):
        actual, expected = (read_checkpoint(tmp_path / run / name)["state_dict"] for run in ("two", "one"))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)

    expected = read_checkpoint(tmp_path / "one/iter_4.pth")["state_dict"]
    (tmp_path / "one/iter_4.pth").unlink()
    output = fsdet("train", tmp_path / "one.py", "--work-dir", tmp_path / "one", "--resume", "--no-test").out
    assert "Resumed from iteration 2" in output
    torch.testing.assert_close(read_checkpoint(tmp_path / "one/iter_4.pth")["state_dict"], expected, rtol=0, atol=0)
