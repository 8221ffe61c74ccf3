"""`fsdet predict` on a real RTSP server, which is stopped and restarted. It runs on request; see docs/live.md."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from statistics import median

import av
import pytest

from fsdet_ext.datasets.media.video import Video
from tests.deploy.onnx_graphs import draw_object, write_graph
from tests.plugins.live import PASSWORD, MjpegCamera, wait_until

pytestmark = pytest.mark.skipif("FSDET_MEDIAMTX" not in os.environ, reason="set FSDET_MEDIAMTX to the mediamtx program")

DURATION = float(os.environ.get("FSDET_RTSP_SECONDS", 660))
WINDOW_COUNT = 11  # the first is the warm-up
OUTAGE_SECONDS = 5
FPS = 25
LOOP_FRAME_COUNT = 250
MAX_MEMORY_GROWTH_MB = 10
MAX_LATENCY_GROWTH_MS = 50

# The model takes 100 ms, without using the CPU, so it cannot keep up with the source.
SLOW_FSDET = """
import time
from fsdet_ext.cli import run_process
from fsdet_ext.deploy.runtime.session import OnnxSession
run = OnnxSession.run
OnnxSession.run = lambda *args: time.sleep(0.1) or run(*args)
run_process()
"""


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def encode_loop(path):
    """The object's left edge is the index of its frame."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast", "g": str(FPS)}, width=320, height=240)
        for index in range(LOOP_FRAME_COUNT):
            image = draw_object((index, 100, index + 40, 140), (320, 240))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode(None))


def publish_loop(path, url, send_times, stop):
    """Send the encoded loop in real time, and again whenever the server is back."""
    while not stop.wait(0.2):
        with (
            suppress(av.FFmpegError),
            av.open(path) as source,
            av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}, timeout=5) as output,
        ):
            stream = output.add_stream_from_template(source.streams.video[0])
            payloads = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
            output.start_encoding()
            start_time = time.monotonic()
            for index in count():
                if stop.wait(start_time + index / FPS - time.monotonic()):
                    return
                payload, is_keyframe = payloads[index % LOOP_FRAME_COUNT]
                packet = av.Packet(payload)
                packet.is_keyframe = is_keyframe
                packet.stream = stream
                packet.time_base = Fraction(1, FPS)
                packet.pts = packet.dts = index
                send_times[index % LOOP_FRAME_COUNT] = time.monotonic()
                output.mux(packet)


def read_memory_mb(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def collect_latencies_ms(rows_file, send_times, seconds):
    """Return, for each new frame, the time from sending it until its row is in `predictions.csv`."""
    latencies = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for row in csv.reader(rows_file.readlines()):
            if row[2] == "dent":
                latencies.append(1000 * (time.monotonic() - send_times[round(float(row[4]))]))
        time.sleep(0.005)
    return latencies


def test_memory_and_latency_stay_flat_across_a_server_restart(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    user = {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": [user]}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"logLevel": "error", "paths": {"cam": {}}}
    (tmp_path / "server.yml").write_text(json.dumps(settings))
    server_command = os.environ["FSDET_MEDIAMTX"], tmp_path / "server.yml"
    url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}/cam"
    model_path = write_graph(tmp_path / "model.onnx", overlapping_classes=[])
    out = tmp_path / "out"
    encode_loop(tmp_path / "loop.mp4")
    send_times = {}
    stop = threading.Event()
    publisher = threading.Thread(target=publish_loop, args=(tmp_path / "loop.mp4", url, send_times, stop))
    windows = []

    def measure_windows(window_count):
        for _ in range(window_count):
            latencies = collect_latencies_ms(rows_file, send_times, DURATION / WINDOW_COUNT)
            # A backlog would delay every frame, whereas other load on the machine raises only the median.
            windows.append((read_memory_mb(client), min(latencies)))
            latency_text = f"latency {min(latencies):.0f} ms minimum, {median(latencies):.0f} ms median"
            print(f"{len(latencies)} frames, {windows[-1][0]:.1f} MB, {latency_text}")

    with ExitStack() as stack:
        server = stack.enter_context(start_process(*server_command))
        publisher.start()
        stack.callback(publisher.join)
        stack.callback(stop.set)
        wait_until(lambda: send_times)
        command = sys.executable, "-c", SLOW_FSDET, "predict", model_path, url, "--track", "-o", out
        client = stack.enter_context(
            start_process(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        )
        wait_until((out / "totals.csv").exists)
        rows_file = stack.enter_context((out / "predictions.csv").open())
        measure_windows(WINDOW_COUNT // 2)
        server.kill()
        time.sleep(OUTAGE_SECONDS)
        rows_file.readlines()
        stack.enter_context(start_process(*server_command))
        measure_windows(WINDOW_COUNT - WINDOW_COUNT // 2)
        client.send_signal(signal.SIGTERM)
        log = client.communicate(timeout=60)[0]

    print(log)
    assert client.returncode == 0
    assert "1 reconnections" in log
    records = json.loads((out / "predictions.json").read_text())
    assert records[-1]["frame"] > 2 * len(records)  # most frames were dropped
    assert sum(1 for path in out.glob("*.mp4") for _ in Video(path)) == len(records)
    MjpegCamera.assert_no_credentials(f"{log} {[path.read_bytes() for path in out.iterdir()]}")
    memory, latency = zip(*windows[1:], strict=True)
    assert max(memory) - memory[0] < MAX_MEMORY_GROWTH_MB
    assert max(latency) - latency[0] < MAX_LATENCY_GROWTH_MS
