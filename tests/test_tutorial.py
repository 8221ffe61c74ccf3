"""Runs docs/tutorial.md's code and commands, with fewer images and shorter training."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]

TEACHER_OPTIONS = "views=1", "folds=2", "train_cfg.max_iters=0", "pixel_training.train_cfg.max_iters=2"
STUDENT_OPTIONS = "model.image_size=128", "student.train_cfg.effective_batch=4", "student.train_cfg.max_iters=100"


@contextmanager
def start_server(model):
    """Yield the address of `fsdet serve`, on a free port."""
    command = [sys.executable, "-u", "-m", "fsdet_ext", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield next(match[0] for line in process.stdout if (match := re.search(r"http://[\w.]+:\d+", line)))
        finally:
            process.terminate()


def test_the_tutorial(repo, fsdet, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    httpx = pytest.importorskip("httpx2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(repo))
    page = (repo / "docs/tutorial.md").read_text().replace(", 8)", ", 4)").replace(", 60)", ", 6)")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    *commands, serve_command, request = map(shlex.split, lines)
    for _, subcommand, *arguments in commands:
        if "realtime" in arguments:
            arguments += "--cfg-options", *TEACHER_OPTIONS, "teacher_model.backbone.patches=130", *STUDENT_OPTIONS
        elif subcommand in ("fit", "add"):
            arguments += "--cfg-options", *TEACHER_OPTIONS, "model.backbone.patches=130"
        fsdet(subcommand, *arguments)
    assert len(list(Path("round1/images").iterdir())) == 4
    assert json.loads(Path("evaluation_fast/metrics.json").read_text())["overall"]["AP50"] > 0.5

    image = Path(request[2].removeprefix("@"))
    with start_server(serve_command[2]) as address:
        url = request[3].replace("http://127.0.0.1:9090", address)
        record = httpx.post(url, content=image.read_bytes(), trust_env=False, timeout=60).json()
    fsdet("predict", "fast.onnx", image, "-o", "expected")
    assert record["detections"] == json.loads(Path("expected/predictions.json").read_text())[0]["detections"] != []
