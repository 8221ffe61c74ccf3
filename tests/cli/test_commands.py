import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from fsdet_ext.bundled import list_bundled_configs
from fsdet_ext.cli import build_parser


def run_python(*args, **kwargs):
    return subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True, text=True, **kwargs)


@pytest.mark.parametrize("command", [["-m", "fsdet_ext"], ["tools/train.py"], ["tools/test.py"]])
def test_help_imports_no_torch(repo, command):
    result = run_python("-X", "importtime", *command, "--help", cwd=repo)
    assert "usage: fsdet" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize("command", ["train c", "test c m", "sweep c", "fit d", "add m d -o n", "stream m v", "demo"])
def test_repeated_cfg_options_accumulate(command):
    args = build_parser().parse_args([*command.split(), "--cfg-options", "a=1", "--cfg-options", "b=2", "c=3"])
    assert args.cfg_options == ["a=1", "b=2", "c=3"]


def test_an_unknown_config_error_lists_the_bundled_configs(fsdet):
    assert "fsod/small/voc_split1_1shot.py" in fsdet("train", "fsod/vco.py", status=1).err


def test_doctor_passes_and_exits_without_warnings():
    result = run_python("-m", "fsdet_ext", "doctor")
    assert result.stdout.endswith("No problems found.\n") and "leaked" not in result.stderr


def test_a_rejected_command_exits_with_status_1(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        run_python("-m", "fsdet_ext", "check", tmp_path / "nothing")
    assert error_info.value.returncode == 1 and "nothing" in error_info.value.stdout + error_info.value.stderr


def test_doctor_gives_the_fix_for_each_problem(fsdet, monkeypatch, tmp_path):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "2.2.0" if "mmcv" in name else version(name))
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.delitem(sys.modules, "fsdet_ext.compat.opencv")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FSDET_CACHE", str(tmp_path / "file"))
    report = fsdet("doctor", status=1).out
    for text in ("2.2.0 is installed", "pip install 'mmcv-lite", "libgl1", "skipped  mmcv", "set FSDET_CACHE"):
        assert text in report


def test_the_wheel_contains_the_configs_and_trains_outside_the_checkout(repo, tmp_path, tiny_config, trained):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for name in ("fsdet_ext", "configs"):
        shutil.copytree(repo / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(repo / name, source)
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # the wheel is built from the sdist
    shutil.rmtree(source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    run_options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert run_python("-m", "fsdet_ext", "config", **run_options).stdout.split() == list_bundled_configs()
    demo_config = run_python("-m", "fsdet_ext", "config", "fsod/demo.py", **run_options).stdout.strip()
    assert demo_config.startswith(str(site))
    (tmp_path / "custom.py").write_text(f"_base_ = {demo_config!r}\n" + tiny_config.read_text().split("\n", 2)[2])
    run_python("-m", "fsdet_ext", "train", "custom.py", **run_options)
    assert list(tmp_path.glob("work_dirs/*/custom/split1_2shot_generalized_seed0/metrics.json"))
