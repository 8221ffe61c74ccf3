"""The installation of docs/install.md without PyTorch: a process that can import only the `runtime` group."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytest.importorskip("onnxruntime")

from fsdet_ext.datasets.media.video import write_video
from tests.deploy.onnx_graphs import draw_object, write_graph

PROGRAM = """
import contextlib, io, json, sys
blocked_modules, commands = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(set(blocked_modules) - set(sys.modules)))

import fsdet_ext
from fsdet_ext.cli import main

model = fsdet_ext.load("model.onnx")
outcomes = {"plot": model.predict("a.png").plot().size, "evaluate": model.evaluate("data")["overall"]["AP"]}
outcomes["accuracy"] = fsdet_ext.load("classifier.onnx").evaluate("classes")["overall"]["accuracy"]
for command in commands:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        outcomes[command] = main(command.split()), output.getvalue()
print(json.dumps(outcomes))
"""
ONNX_COMMANDS = [
    "predict model.onnx a.png a.mp4 --labels coco",
    "eval model.onnx data",
    "check data",
    "doctor",
]
TORCH_COMMANDS = [
    "fit data",
    "predict model.safetensors a.png -o other",
    "add model.safetensors data -o new.safetensors",
    "export model.safetensors -o new.onnx",
    "stream model.safetensors a.mp4",
    "train fsod/demo.py",
    "sweep fsod/demo.py",
    "demo",
]


@pytest.fixture(scope="module")
def project(repo):
    return tomllib.loads((repo / "pyproject.toml").read_text())


def list_installed_dependencies(requirements):
    """Return the names of `requirements` and of their transitive dependencies."""
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            name = canonicalize_name(requirement.name).removesuffix("-headless")  # the full installation's OpenCV
            names |= {name, *list_installed_dependencies(metadata.requires(name) or ())}
    return names


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("without_torch")
    write_graph(root / "model.onnx", tile=64, overlapping_classes=[])
    write_graph(root / "classifier.onnx", "classification")
    (root / "model.safetensors").touch()
    for name in ("a.png", "data/a.png", "classes/dent/a.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        draw_object().save(root / name)
    (root / "classes/stain").mkdir()
    draw_object((0, 0, 5, 5)).save(root / "classes/stain/b.png")
    (root / "data/labels.csv").write_text("filename,class,xmin,ymin,xmax,ymax\na.png,dent,10,20,40,30\n")
    with write_video(root / "a.mp4", 10) as add_frame:
        add_frame(draw_object())
    return root


@pytest.fixture(scope="module")
def outcomes(directory, project):
    allowed = list_installed_dependencies(project["dependency-groups"]["runtime"]) | {"fsdet-ext"}
    blocked_modules = [
        module
        for module, distributions in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, distributions)) and module not in sys.stdlib_module_names
    ]
    assert {"torch", "mmdet", "mmengine", "mmcv", "onnx"} <= set(blocked_modules)
    arguments = json.dumps([blocked_modules, ONNX_COMMANDS + TORCH_COMMANDS])
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM], input=arguments, cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_exported_models_run(outcomes, directory, read):
    for command in ONNX_COMMANDS:
        assert outcomes[command][0] == 0, outcomes[command]
    assert outcomes["plot"] == [96, 64] and outcomes["evaluate"] == pytest.approx(100)
    expected = [{"label": "dent", "score": 0.9, "box": [10, 20, 40, 30]}]
    assert [record["detections"] for record in read(directory / "predictions/predictions.json")] == [expected] * 2
    assert outcomes["accuracy"] == 50


def test_the_other_commands_say_what_to_install(outcomes):
    for command in TORCH_COMMANDS:
        status, output = outcomes[command]
        assert status == 1 and "needs PyTorch" in output and "pip install" in output, command


def test_the_group_has_the_version_limits_of_the_package(project):
    group_only = set(project["dependency-groups"]["runtime"]) - set(project["project"]["dependencies"])
    assert group_only == {"onnxruntime", "opencv-python-headless"}
