"""`fsdet train` and `fsdet test`, end to end."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.model import BaseModel

from fsdet_ext.data.scenes import write_scenes
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.errors import FsdetError


def read_state(directory):
    return read_stored_model(directory / "model.safetensors").state


def assert_same_weights(first, second):
    torch.testing.assert_close(read_state(first), read_state(second), rtol=0, atol=0)


@pytest.fixture
def train(fsdet, tiny_config, tmp_path, trained):
    return lambda *args, **kwargs: fsdet("train", tiny_config, "--work-dir", tmp_path / "run", *args, **kwargs)


@pytest.fixture
def score(fsdet, tiny_config, tmp_path, read):
    def run(model, *args):
        fsdet("test", tiny_config, model, "--work-dir", tmp_path / "test", *args)
        return read(tmp_path / "test" / "metrics.json")

    return run


def test_a_run_records_what_produced_it(trained, read, scenes):
    metrics = read(trained / "metrics.json")
    shots = BoxList.read(trained / "shots.json")
    assert list(metrics["per_class"]) == list(shots.classes) == ["disc", "square", "star", "moon"]
    assert metrics["protocol"]["shot_counts"] == dict.fromkeys(shots.classes, 2)
    assert metrics["protocol"]["shot_source"] == "seeded draw"
    assert metrics["training"]["finetune"]["bank"] == "box crops of the base classes"
    model = read_stored_model(trained / "model.safetensors")
    assert model.info["run"]["shots"] == shots.to_json()
    assert model.state["calibration.prototypes.counts"].tolist() == [2, 2, 2, 2]
    assert str(scenes) not in str(model.info) + str(metrics)


def test_the_learning_rate_follows_the_schedule(train):
    options = "param_scheduler.warmup=0.5", "param_scheduler.drops=[0.75]", "default_hooks.logger.interval=1"
    log = train("--no-test", "--cfg-options", *options, "optim_wrapper.optimizer.lr=0.01").out
    assert [float(rate) for rate in re.findall(r" lr: (\S+)", log)] == [0.005, 0.01, 0.01, 0.001]


def test_other_experiments_reuse_the_base_stage_and_the_bank(train, tmp_path, read):
    log = train("--shot", 1, "--protocol", "novel", "--support-seed", 3, "--seed", 5).out
    assert "Reusing the base stage" in log and "Reusing the amplification bank" in log
    assert "box crops of the base classes" in log and "base AP50 n/a" in log
    assert read(tmp_path / "run/metrics.json")["protocol"]["shot_counts"] == {"star": 1, "moon": 1}


def test_the_base_stage_is_keyed_by_settings_and_data(train, scenes, tmp_path):
    copy = shutil.copytree(scenes, tmp_path / "copy")
    short_run = "--no-test", "--cfg-options", "train_cfg.max_iters=1"
    assert "Reusing the base" in train("--data-root", copy, *short_run, "model.test_cfg.rcnn.score_thr=0.2").out
    assert "Training the base" in train(*short_run, "base_stage.custom_hooks.0.rpn_scale=0.5").out
    images = sorted((copy / "VOC2007/JPEGImages").glob("train*"))
    for image in images[1:]:
        shutil.copy(images[0], image)
    assert "Training the base" in train("--data-root", copy, *short_run).out


def test_no_novel_label_reaches_the_base_stage(train, scenes, tmp_path, trained):
    """Relabeling every novel box leaves a newly trained base stage exactly as it was."""
    copy = shutil.copytree(scenes, tmp_path / "copy")
    for xml in (copy / "VOC2007/Annotations").iterdir():
        xml.write_text(xml.read_text().replace("star", "swap").replace("moon", "star").replace("swap", "moon"))
    for name, root in (("first", scenes), ("second", copy)):
        train(
            "--data-root", root, "--no-test", "--cfg-options", f"cache_dir={tmp_path / name}", "train_cfg.max_iters=1"
        )
    first, second = (next((tmp_path / name / "base").iterdir()) for name in ("first", "second"))
    assert first.name == second.name
    assert_same_weights(first, second)
    assert read_stored_model(first / "model.safetensors").info["classes"] == ["disc", "square"]


def test_a_bank_directory_is_used_and_named(train, tmp_path, read, scenes, trained):
    for index, image in enumerate(sorted((scenes / "VOC2007/JPEGImages").iterdir())[:6]):
        (tmp_path / "my bank" / str(index % 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, tmp_path / "my bank" / str(index % 3))
    assert "bank's 3 classes" in train("--bank", tmp_path / "my bank").out
    assert read(tmp_path / "run/metrics.json")["training"]["finetune"]["bank"] == "class directories in my bank"
    key = "roi_head.bbox_head.fc_cls.weight"
    assert not torch.equal(read_state(tmp_path / "run")[key], read_state(trained)[key])


@pytest.mark.parametrize("corruption", ["removed", "truncated", "zeroed"])
def test_resuming_ends_at_the_uninterrupted_runs_weights(train, trained, tmp_path, corruption):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "model.safetensors").unlink()
    content = (run / "iter_4.pth").read_bytes()
    half = len(content) // 2
    (run / "iter_4.pth").write_bytes(content[:half] + (bytes(4096) + content[half + 4096 :]) * (corruption == "zeroed"))
    if corruption == "removed":
        (run / "iter_4.pth").unlink()
    log = train("--resume", "--no-test").out
    assert "Resumed from iteration 2" in log and ("is corrupt" in log) == (corruption != "removed")
    assert_same_weights(run, trained)


@pytest.mark.parametrize("renames", range(2, 5))
def test_a_stop_after_any_rename_resumes_from_the_newest_checkpoint(train, tmp_path, monkeypatch, renames):
    renamed = []
    replace = Path.replace

    def replace_and_stop(path, target):
        renamed.append(replace(path, target).name)
        if sum(name.startswith(("iter_", "last_checkpoint")) for name in renamed) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_stop)
        train(status=130)
    newest = max(int(path.stem[5:]) for path in (tmp_path / "run").glob("iter_*.pth"))
    assert f"Resumed from iteration {newest}" in train("--resume", "--no-test").out


def test_resume_without_a_checkpoint_starts_from_the_base_weights(train, trained, tmp_path):
    assert "starting at iteration 0" in train("--resume", "--no-test").out
    assert_same_weights(tmp_path / "run", trained)


def test_a_new_run_keeps_other_files_and_resumes_its_checkpoints(train, trained, tmp_path, tiny_config, fsdet):
    run = shutil.copytree(trained, tmp_path / "run")
    config = shutil.copy(tiny_config, run)
    options = "--no-test", "--cfg-options", "default_hooks.checkpoint.interval=1", "train_cfg.max_iters=3"
    fsdet("train", config, "--work-dir", run, "--support-seed", 9, *options)
    assert sorted(path.name for path in run.glob("*.pth")) == ["iter_2.pth", "iter_3.pth", "iter_4.pth"]
    assert (run / tiny_config.name).read_text() == tiny_config.read_text() and not (run / "metrics.json").exists()
    assert "Resumed from iteration 3" in train("--resume", "--support-seed", 9, "--no-test").out


def test_the_resolved_config_repeats_the_run_from_a_named_checkpoint(fsdet, trained, tmp_path):
    config = trained / "resolved_config.py"
    checkpoint = trained / "iter_2.pth"
    assert "Resumed from iteration 2" in fsdet("train", config, "--work-dir", tmp_path, "--resume", checkpoint).out
    assert_same_weights(tmp_path, trained)


def test_resume_rejects_another_experiments_checkpoint(train, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    assert "other shots" in train("--resume", "--support-seed", 9, status=1).err
    assert_same_weights(tmp_path / "run", trained)


def test_a_diverging_run_stops_and_saves_no_invalid_weights(train, tmp_path):
    options = "optim_wrapper.optimizer.lr=1e30", "default_hooks.checkpoint.interval=1"
    assert "not finite" in train("--cfg-options", *options, status=1).err
    assert not (tmp_path / "run/model.safetensors").exists()
    for path in (tmp_path / "run").glob("*.pth"):
        assert all(tensor.isfinite().all() for tensor in read_stored_model(path).state.values())


def test_two_processes_match_one_at_the_same_effective_batch(tiny_config, trained, tmp_path, repo, read, score):
    command = ["tools/dist_train.sh", tiny_config, "2", "--work-dir", tmp_path]
    # A separate cache, so that the base stage and the bank are made by two processes too.
    env = os.environ | {"PYTHON": sys.executable, "FSDET_CACHE": str(tmp_path / "cache")}
    subprocess.run(command, check=True, cwd=repo, timeout=240, env=env)
    two, one = ({k: v for k, v in read_state(run).items() if "prototypes" not in k} for run in (tmp_path, trained))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
    assert read(tmp_path / "shots.json") == read(trained / "shots.json")
    metrics = read(tmp_path / "metrics.json")
    assert (metrics["environment"]["processes"], metrics["protocol"]["test_pictures"]) == (2, 5)
    assert metrics["overall"] == pytest.approx(score(tmp_path / "model.safetensors")["overall"])


def test_two_slurm_tasks_score_five_images_as_one_process_does(tiny_config, trained, tmp_path, read):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
            "SLURM_NODELIST": "localhost",
        }
    command = [sys.executable, "-m", "fsdet_ext", "test", tiny_config, trained / "model.safetensors"]
    tasks = [
        subprocess.Popen(
            [*command, "--launcher", "slurm", "--work-dir", tmp_path],
            env=os.environ | rendezvous | {"SLURM_NTASKS": "2", "SLURM_PROCID": rank, "SLURM_LOCALID": rank},
        )
        for rank in "01"
    ]
    assert [task.wait(240) for task in tasks] == [0, 0]
    two, one = (read(directory / "metrics.json") for directory in (tmp_path, trained))
    assert two["environment"]["processes"] == 2 and two["per_class"] == one["per_class"]


def test_model_file_and_checkpoint_score_as_training_did(score, trained, read, tmp_path):
    expected = read(trained / "metrics.json")
    assert score(trained / "iter_4.pth") == expected
    assert score(trained / "model.safetensors", "--show-dir", tmp_path / "shown") == expected
    assert len(list((tmp_path / "shown").glob("*.jpg"))) == 5


def test_calibration_can_be_changed_or_added_at_test_time(score, trained, train, tmp_path):
    assert score(trained / "model.safetensors", "--cfg-options", "model.calibration=None")["calibration"] is None
    other = score(trained / "model.safetensors", "--cfg-options", "model.calibration.backbone=test_resnet")
    assert other["calibration"]["backbone"] == "test_resnet"
    train("--no-test", "--cfg-options", "model.calibration=None", "model.neck=None")
    added = score(tmp_path / "run/model.safetensors")
    assert added["calibration"]["alpha"] == 0.6 and added["training"]["finetune"]["bank"] is None


def test_the_experiment_comes_from_the_model(score, train, tmp_path, fsdet, tiny_config):
    train("--shot", 1, "--protocol", "novel", "--holdout", 0.25, "--no-test")
    protocol = score(tmp_path / "run/model.safetensors")["protocol"]
    assert (protocol["shot"], protocol["protocol"], protocol["test_pictures"]) == (1, "novel", 3)
    for flags, message in [
        (["--shot", 2], "trained with shot 1"),
        (["--holdout", 0.5], "holdout 0.25"),
        (["--test-set", "2007/train"], "trained on 2007/train"),
    ]:
        assert message in fsdet("test", tiny_config, tmp_path / "run/model.safetensors", *flags, status=1).err


def test_load_from_may_not_know_the_novel_classes(train, trained):
    assert "star, moon" in train("--cfg-options", f"load_from={trained / 'model.safetensors'}", status=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data-root", "nowhere"], "fsdet download voc --data-root nowhere"),
        (["--test-set", "2007/train"], "also test images"),
        (["--split", 4], "Choose from: 1, 2, 3"),
        (["--shot", 0], "1 or more"),
        (["--device", "cuda:99"], "is not available"),
        (["--cfg-options", "train_dataloader.dataset.ann_file=a.json"], "A run sets the ann_file"),
        (["--bank", "nowhere"], "not a directory"),
        (["--cfg-options", "model.neck.top_shar=0.5"], "model.neck.top_share"),
        (["--cfg-options", "model.rpn_head.nonsense=1"], "no setting"),
        (["--bank", "unused", "--cfg-options", "custom_hooks=[]"], "--bank has no effect"),
        (["--cfg-options", "shot=5"], "few_shot.shot"),
        (["--cfg-options", "model.calibration.alhpa=0"], "model.calibration.alpha"),
    ],
)
def test_bad_input_is_rejected_before_training(train, flags, message):
    outcome = train(*flags, status=1)
    assert message in outcome.err and "Iter(train)" not in outcome.out


def test_a_corrupt_image_is_named_before_training(train, tmp_path):
    write_scenes(tmp_path, {"train": [["disc", "star"]] * 4, "test": [["star"]]}, size=(120, 90))
    corrupt_path = tmp_path / "VOC2007/JPEGImages/test0000.jpg"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:1500])
    outcome = train("--data-root", tmp_path, status=1)
    assert str(corrupt_path) in outcome.err and "Iter(train)" not in outcome.out


@pytest.mark.slow
def test_small_coco_config_on_real_images(fsdet, real_data, tmp_path, read):
    """A smoke run: its score means nothing."""
    random = "backbone.init_cfg.weights", "roi_head.shared_head.init_cfg.weights", "calibration.weights"
    options = [f"model.{key}=None" for key in random] + ["base_stage.train_cfg.max_iters=1", "train_cfg.max_iters=1"]
    options += "model.calibration.size=(128,96)", "test_dataloader.dataset.pipeline.1.scale=(192,128)"
    options += "model.test_cfg.rpn.max_per_img=8", "custom_hooks.1.size=32"
    data = "--data-root", real_data / "coco", "--train-sets", "instances_val2017.json", "--holdout", 0.2
    fsdet("train", "fsod/small/coco_1shot.py", *data, "--work-dir", tmp_path, "--cfg-options", *options)
    metrics = read(tmp_path / "metrics.json")
    assert len(metrics["per_class"]) == 20 and metrics["protocol"]["metric"] == "coco"
    assert metrics["protocol"]["shot_counts"]["person"] == 1 and metrics["novel"]["AP"] is not None


@pytest.mark.parametrize(
    ("calibration", "expected"),
    [
        (dict(type="ClassificationCalibration"), "convnext_tiny.fb_in22k_ft_in1k"),
        (dict(type="ClassificationCalibration", backbone="test_convnext"), "test_convnext.r160_in1k"),
    ],
)
def test_calibration_weights_are_fetched_before_the_base_stage(
    fsdet, tiny_config, tmp_path, monkeypatch, calibration, expected
):
    def fail_to_download(name):
        raise FsdetError(f"Could not download {name}.")

    monkeypatch.setattr("fsdet_ext.engine.pretrained.fetch_hub_weights", fail_to_download)
    config = tmp_path / "config.py"
    model = dict(calibration=dict(calibration, _delete_=True))
    config.write_text(f"_base_ = {str(tiny_config)!r}\nmodel = {model}\ncache_dir = {str(tmp_path)!r}")
    outcome = fsdet("train", config, "--work-dir", tmp_path / "run", status=1)
    assert f"Could not download {expected}." in outcome.err and "Training the base stage" not in outcome.out


def test_a_schedule_of_days_is_announced_after_the_first_step(train, tmp_path, monkeypatch):
    def stop_at_second_step(*args, **kwargs):
        if finished_steps:
            raise KeyboardInterrupt
        finished_steps.append(train_step(*args, **kwargs))
        return finished_steps[0]

    finished_steps = []
    train_step = BaseModel.train_step
    monkeypatch.setattr(BaseModel, "train_step", stop_at_second_step)
    options = "--cfg-options", "model.neck=None", "model.calibration=None"
    log = train(*options, "train_cfg.max_iters=1000000000", status=130).out
    days, seconds = re.search(r"about (\S+) days on this CPU: 2,000,000,000 steps of (\S+) s", log).groups()
    assert float(days.replace(",", "")) * 86400 / 2e9 == pytest.approx(float(seconds), abs=0.006)
    assert "configs/fsod/frozen/voc_split1_1shot.py or configs/fsod/small/voc_split1_1shot.py" in log
    finished_steps.clear()
    assert " days " not in train(*options, status=130).out
