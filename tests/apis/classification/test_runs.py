import shutil
import subprocess
import sys

import pytest
import torch
from mmengine.registry import init_default_scope
from mmpretrain import get_model
from mmpretrain.registry import MODELS
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.classification.benchmark import stages
from fsdet_ext.apis.classification.building import build_metadata
from fsdet_ext.apis.classification.predictor import COMPONENTS
from fsdet_ext.bundled import find_config, list_bundled_configs
from fsdet_ext.cli import main
from fsdet_ext.engine.checkpoints import read_checkpoint, read_stored_model
from fsdet_ext.engine.config import apply_options, copy_config, read_config
from fsdet_ext.engine.model_file import check_components

# Runs a script, and lists the threads that are left when its process ends.
LIST_THREADS_AT_EXIT = """
import os, pathlib, runpy, sys
def report_and_exit(status, exit=os._exit):
    print("left:", [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")], flush=True)
    exit(status)
os._exit = report_and_exit
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, episodic_config):
    directory = tmp_path_factory.mktemp("run")
    assert main(["train", str(episodic_config), f"--work-dir={directory}", f"--show-dir={directory / 'shown'}"]) == 0
    return directory


@pytest.mark.parametrize("name", [name for name in list_bundled_configs() if name.startswith("fewshot_cls/")])
def test_every_config_and_variant_builds_and_fits_in_a_model_file(name, color_dataset):
    init_default_scope("mmpretrain")
    cfg = read_config(find_config(name))
    cfg.few_shot.update(data_root=str(color_dataset), test_root=None)
    for options in cfg.to_dict().get("variants", {"": {}}).values():
        variant = copy_config(cfg)
        apply_options(variant, options)
        data = stages.read_splits(variant)
        settings = stages.list_stage_settings(variant).values()
        for stage in [stages.build_training_config(stage, data, None) for stage in settings] or [variant]:
            with torch.device("cpu" if stage.model.backbone.type == "ResNet" else "meta"):
                assert MODELS.build(stage.model).head.channels
            info = build_metadata(stage.model, stage.test_dataloader.dataset.pipeline, [], {})
            check_components([info["model"], info["pipeline"]], COMPONENTS, name)


def test_a_run_scores_shows_and_predicts(run, color_dataset, read, fsdet, episodic_config, tmp_path):
    metrics = read(run / "metrics.json")
    assert metrics["novel"]["accuracy"] > 90 and metrics["base"]["accuracy"] is None
    assert list(metrics["training"]) == ["pre-training", "training"] and sum(map(sum, metrics["confusion"])) == 240
    assert all(Image.open(run / "shown" / f"{name}.png").width > 300 for name in ("confusion", "tsne", "grad_cam"))
    model = fsdet_ext.load(run / "model.safetensors")
    assert [
        result["label"] for result in model.predict(color_dataset / f"novel/c{n}/0.png" for n in "789")
    ] == model.classes
    fsdet("test", episodic_config, run / "model.safetensors", "--work-dir", tmp_path)
    assert read(tmp_path / "metrics.json")["confusion"] == metrics["confusion"]
    fsdet("test", episodic_config, run / "iter_2.pth", "--work-dir", tmp_path, "--shot", 4, "--way", 2)
    assert read(tmp_path / "metrics.json")["protocol"]["shot"] == 4


def test_mmpretrain_builds_the_model_from_the_resolved_config(run):
    model = get_model(str(run / "resolved_config.py"), pretrained=str(run / "model.safetensors"))
    torch.testing.assert_close(model.state_dict(), read_stored_model(run / "model.safetensors").state, rtol=0, atol=0)


def test_the_best_validated_weights_are_kept(run):
    best = read_checkpoint(run / "iter_4.pth")["best"]
    state = read_stored_model(run / "model.safetensors").state
    assert best["iteration"] == 2  # no later validation can beat 100
    assert all(torch.equal(state[key], value) for key, value in best["state"].items() if "supports" not in key)


def assert_same_weights(first, second, **tolerance):
    first, second = (read_stored_model(directory / "iter_4.pth").state for directory in (first, second))
    keys = [key for key in first if "running" not in key and "tracked" not in key]  # they differ between ranks
    torch.testing.assert_close([first[key] for key in keys], [second[key] for key in keys], **tolerance)


def test_resuming_and_workers_change_nothing(run, fsdet, episodic_config, tmp_path):
    shutil.copy(run / "iter_2.pth", tmp_path)
    flags = "--work-dir", tmp_path, "--no-test", "--resume", "--cfg-options", "train_dataloader.num_workers=2"
    assert "Resumed from iteration 2" in fsdet("train", episodic_config, *flags).out
    assert_same_weights(run, tmp_path, atol=0, rtol=0)


def test_two_processes_take_the_same_episodes_and_end_cleanly(run, fsdet, episodic_config, tmp_path, repo, read):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    flags = episodic_config, "--work-dir", tmp_path, "--episodes", "41"
    script = "--no-python", sys.executable, "-c", LIST_THREADS_AT_EXIT, repo / "tools/train.py"
    out = subprocess.check_output([*torchrun, *script, *flags], text=True)
    assert out.count("left:") == 2 and "gloo_" not in out  # a thread of gloo's could abort the process
    assert_same_weights(run, tmp_path, atol=2e-4, rtol=0)
    distributed = read(tmp_path / "metrics.json")  # of 21 images and 41 episodes, so neither divides evenly
    fsdet("test", episodic_config, tmp_path / "model.safetensors", *flags[1:])
    assert distributed["environment"]["processes"] == 2
    assert read(tmp_path / "metrics.json")["confusion"] == distributed["confusion"]


def test_invalid_input_is_rejected_before_training(fsdet, episodic_config, tmp_path, run, color_dataset, trained):
    def get_error(*flags, subcommand="train"):
        return fsdet(subcommand, episodic_config, *flags, "--work-dir", tmp_path, status=1).err

    assert "'c7' (7)" in get_error("--shot", 6)
    assert "training set has only" in get_error("--cfg-options", "train_dataloader.dataset.way=5")
    assert "--split does not apply" in get_error("--split", 2)
    assert not list(tmp_path.glob("*.pth"))
    model = run / "model.safetensors"
    assert "cannot be its novel classes" in get_error(
        model, "--data-root", color_dataset / "novel", "--test-root", color_dataset / "base", subcommand="test"
    )
    assert "trained on these base images" in get_error(model, "--protocol", "generalized", subcommand="test")
    assert "a model for detection" in get_error(trained / "model.safetensors", subcommand="test")


def test_a_sweep_shares_training_between_shots_and_test_settings(fsdet, episodic_config, tmp_path, read):
    fsdet(
        "sweep",
        episodic_config,
        "-o",
        tmp_path,
        "--protocol",
        "generalized",
        "--shots",
        1,
        2,
        "--variant",
        "usual",
        "precision=fp32",
        "--variant",
        "tuned",
        "model.head.test_cfg.passes=3",
    )
    results = read(tmp_path / "results.json")
    assert len(list((tmp_path / ".trained").iterdir())) == 1 and len(results["cells"]) == 4
    assert all(mean["base"]["accuracy"]["ci95"] is not None for mean in results["means"] if mean["shot"] != "all")
    assert "Overall accuracy" in (tmp_path / "results.md").read_text()
