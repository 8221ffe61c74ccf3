"""No command overwrites an input, or a file that is not its unedited output."""

import shutil
import tarfile

import pytest
import torch

from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.configs import check_config_output, read_generated_config, write_generated_config
from fsdet_ext.sweep.outputs import check_outputs, write_outputs
from fsdet_ext.visualization.html import Report
from fsdet_ext.visualization.tables import Table

FIT_OPTIONS = "--cfg-options", "model.backbone.weights=None", "model.backbone.patches=36", "views=1", "folds=2"
FIT_OPTIONS += ("train_cfg.max_iters=1",)


@pytest.fixture(scope="module")
def version_1(tmp_path_factory, repo):
    """Directories that release 0.1.0 wrote."""
    directory = tmp_path_factory.mktemp("version_1")
    with tarfile.open(repo / "tests/fixtures/version_1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def evaluate(fsdet, trained, scenes, monkeypatch):
    report = Report(["AP50 1"], tables=[Table("Scores", ["Class"], [])])
    monkeypatch.setattr(
        "fsdet_ext.apis.evaluation.detector.evaluate_detector", lambda *arguments: ({"overall": {"AP50": 1}}, report)
    )
    return lambda output, data=scenes, status=0: fsdet(
        "eval", trained / "model.safetensors", data, "-o", output, status=status
    )


def append_text(path, text="\n# A note.\n"):
    with path.open("a") as file:
        file.write(text)
    return path.read_bytes()


def test_eval_does_not_overwrite_its_labels_or_another_file_beside_the_report(evaluate, tmp_path):
    labels_path = tmp_path / "val.json"
    labels_path.write_text('{"images": []}')
    assert "val.json is an input" in evaluate(tmp_path / "val.html", labels_path, status=1).err
    assert "val.json would be overwritten" in evaluate(tmp_path / "val.html", status=1).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"images": []}']


@pytest.mark.parametrize(("output", "name"), [("page.html", "page.json"), (".", "metrics.json"), (".", "report.html")])
def test_eval_replaces_its_outputs_until_they_are_edited(evaluate, tmp_path, output, name):
    evaluate(tmp_path / output)
    evaluate(tmp_path / output)
    expected = append_text(tmp_path / name, "\n")
    assert f"{name} would be overwritten, but it has changed" in evaluate(tmp_path / output, status=1).err
    assert (tmp_path / name).read_bytes() == expected


def test_eval_keeps_the_metrics_of_a_training_run(evaluate, version_1):
    assert "metrics.json would be overwritten" in evaluate(version_1 / "frozen", status=1).err


def test_fit_without_examples_writes_none_when_rerun_and_keeps_an_edited_config(fsdet, scenes, tmp_path):
    model_path = tmp_path / "model.safetensors"
    config_path = tmp_path / "model.config.py"
    assert "no examples file" in fsdet("fit", scenes, "-o", model_path, "--no-examples", *FIT_OPTIONS).out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.config.py", "model.safetensors"]
    assert str(scenes) not in str(read_model_file(model_path).info)
    check_config_output(config_path)

    expected = append_text(config_path)
    fsdet("train", config_path, "--work-dir", tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").glob("*.safetensors")] == ["model.safetensors"]
    assert "model.config.py would be overwritten" in fsdet("fit", scenes, "-o", model_path, status=1).err
    assert config_path.read_bytes() == expected
    assert "was not written by `fsdet train`" in fsdet("train", config_path, "--work-dir", tmp_path, status=1).err
    options = "--cfg-options", f"load_from={model_path}"
    assert "is an input" in fsdet("fit", scenes, "-o", model_path, *options, status=1).err
    for flags in (["--resume"], ["--no-test"], ["--auto-scale-lr"], ["--show-dir", tmp_path]):
        assert f"{flags[0]} has no effect" in fsdet("train", config_path, *flags, status=1).err


def test_a_config_of_release_0_1_0_is_backed_up_or_if_visibly_edited_kept(version_1, tmp_path):
    old_text = (version_1 / "fitted/model.config.py").read_text()
    path = tmp_path / "model.config.py"
    path.write_text(old_text + "folds = 5\n")
    with pytest.raises(FsdetError, match="is edited"):
        check_config_output(path)
    path.write_text(old_text)
    for text in ("folds = 1\n", "folds = 2\n"):
        write_generated_config(path, text)
        assert read_generated_config(path) == text
    assert [backup.read_text() for backup in tmp_path.glob("*.bak*")] == [old_text]


@pytest.mark.parametrize("name", ["resolved_config.py", "metrics.json", "shots.json", "model.examples.safetensors"])
def test_train_rejects_an_edited_output_before_training(fsdet, tiny_config, trained, tmp_path, name):
    directory = shutil.copytree(trained, tmp_path / "run")
    expected = append_text(directory / name)
    outcome = fsdet("train", tiny_config, "--work-dir", directory, status=1)
    assert f"{name} would be overwritten" in outcome.err
    assert outcome.out == ""
    assert (directory / name).read_bytes() == expected


def test_train_and_test_keep_their_inputs_and_foreign_files(fsdet, tiny_config, trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "run")
    train = "train", tiny_config, "--work-dir", directory
    for name in ("model.safetensors", "iter_2.pth"):
        assert f"{name} is an input" in fsdet(*train, "--cfg-options", f"load_from={directory / name}", status=1).err
    torch.save({"state_dict": {}}, directory / "iter_2.pth")
    assert "iter_2.pth would be overwritten" in fsdet(*train, status=1).err
    (tmp_path / "metrics.json").write_text("{}")
    test = "test", tiny_config, trained / "model.safetensors", "--work-dir", tmp_path
    assert "metrics.json would be overwritten" in fsdet(*test, status=1).err


@pytest.mark.parametrize("is_base", [False, True])
def test_train_does_not_rewrite_the_config_that_it_runs(fsdet, trained, tmp_path, is_base):
    directory = shutil.copytree(trained, tmp_path / "run")
    config_path = directory / "resolved_config.py"
    expected = append_text(config_path)
    (tmp_path / "child.py").write_text(f"_base_ = {str(config_path)!r}\n")
    flags = "--work-dir", directory, "--resume", "--no-test"
    assert "model.examples.safetensors" in fsdet("train", tmp_path / "child.py" if is_base else config_path, *flags).out
    assert config_path.read_bytes() == expected


def test_train_reruns_into_a_directory_of_release_0_1_0_and_show_dir_holds_one_test(
    fsdet, tiny_config, version_1, tmp_path, read
):
    directory = shutil.copytree(version_1 / "frozen", tmp_path / "run")
    flags = "--work-dir", directory, "--show-dir", tmp_path / "shown"
    fsdet("train", tiny_config, *flags, "--holdout", 0.25)
    assert read(directory / "metrics.json")["training"]["finetune"]["config"] == "tiny.py"
    fsdet("test", tiny_config, directory / "model.safetensors", *flags, "--test-set", "2007/test")
    drawings = sorted((tmp_path / "shown").glob("*.jpg"))
    assert ["_test" in path.name for path in drawings] == [True] * 5
    append_text(drawings[0])
    assert f"{drawings[0].name} would be overwritten" in fsdet("train", tiny_config, *flags, status=1).err


@pytest.mark.parametrize("flags", [["--auto-scale-lr"], ["--show-dir", "shown", "--no-test"], ["--amp"]])
def test_train_rejects_a_flag_without_effect(fsdet, tiny_config, monkeypatch, flags):
    monkeypatch.setattr("fsdet_ext.engine.precision.choose_precision", lambda precision, device: "fp32")
    assert f"{flags[0]} has no effect" in fsdet("train", tiny_config, *flags, status=1).err


def test_a_sweep_replaces_its_tables_until_they_are_edited(version_1, tmp_path, read):
    directory = shutil.copytree(version_1 / "sweep", tmp_path / "sweep")
    old_table = (directory / "results.md").read_text()
    for config_name in ("first.py", "second.py"):
        write_outputs(directory, read(directory / "results.json") | {"config": config_name})
    assert "second.py" in (directory / "results.md").read_text()
    assert [path.read_text() for path in directory.glob("results.md.bak*")] == [old_table]
    append_text(directory / "results.md")
    with pytest.raises(FsdetError, match=r"results\.md would be overwritten"):
        check_outputs(directory)


def test_demo_keeps_a_foreign_file_among_its_scenes(fsdet, tmp_path, monkeypatch):
    for name in ("_SCENES_PER_BASE_CLASS", "_SCENES_PER_NOVEL_CLASS", "_TEST_SCENE_COUNT"):
        monkeypatch.setattr(f"fsdet_ext.cli.demo.{name}", 1)
    monkeypatch.setattr("fsdet_ext.cli.train.run_config", lambda cfg, args: None)
    fsdet("demo", "-o", tmp_path)
    fsdet("demo", "-o", tmp_path)
    path = tmp_path / "scenes/VOC2007/ImageSets/Main/test.txt"
    expected = append_text(path)
    assert "test.txt would be overwritten" in fsdet("demo", "-o", tmp_path, status=1).err
    assert path.read_bytes() == expected
