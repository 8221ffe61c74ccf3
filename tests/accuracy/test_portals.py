"""The accuracy floor of MCNN-LLS on a short synthetic video that drifts away from the labeled images."""

import pytest

from fsdet_ext.data.portals import write_portals
from tools.streams.portals import compute_frame_error

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]


def test_a_stream_lowers_the_frame_error(fsdet, tmp_path):
    write_portals(data := tmp_path / "data", 102, train=10, val=1, length=400)
    flags = "--data-root", data / "pictures", "--shot", 10, "--work-dir", tmp_path / "run", "--no-test"
    fsdet("train", "continual/mcnn_lls.py", *flags, "--cfg-options", "train_cfg.max_iters=300")
    inputs = tmp_path / "run/model.safetensors", data / "video.mp4", "--no-pictures"
    fsdet("predict", *inputs, "-o", tmp_path / "static")
    fsdet("stream", *inputs, "-o", tmp_path / "streamed", "--foreground")
    static_error, streamed_error = (compute_frame_error(tmp_path / name, data) for name in ("static", "streamed"))
    assert streamed_error < static_error - 0.04  # measured: 0.285 and 0.185
