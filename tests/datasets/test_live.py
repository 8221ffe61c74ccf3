"""Addresses, and the frames of an MJPEG server on loopback."""

import logging
import socket
import traceback
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import av.logging
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.cli.source_options import RedactingParser
from fsdet_ext.datasets.media import live
from fsdet_ext.datasets.media.addresses import parse_source
from fsdet_ext.datasets.media.inputs import name_inputs
from fsdet_ext.datasets.media.live import LiveSource
from fsdet_ext.errors import FsdetError
from tests.plugins.live import PASSWORD, encode_frame, read_frame_index, wait_until


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        (0, "camera:0"),
        ("12", "camera:12"),
        ("/dev/video2", "camera:2"),
        ("rtsp://admin:p@ss@cam.example:554/stream1", "rtsp://cam.example:554/stream1"),
        ("RTSPS://[::1]:322/a?token=x#y", "rtsps://[::1]:322/a"),
        ("rtsp://cam.example/user=admin_password=x_channel=1.sdp", "rtsp://cam.example/user"),
        (Path("http://admin:x@cam.example/video"), "http://cam.example/video"),
    ],
)
def test_names_omit_credentials(source, expected_name):
    assert str(parse_source(source)) == expected_name


def test_an_existing_path_is_not_a_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0").mkdir()
    (tmp_path / "1").touch()
    paths = ["0", "1", "./2", Path("3"), "photos/a@2x.jpg", r"C:\me@work\a.jpg"]
    assert list(map(parse_source, paths)) == list(map(Path, paths))
    assert str(parse_source(0)) == "camera:0"


@given(
    st.sampled_from(["rtsp://", "http://", "rtmp://", "rtsp:/", "source=rtsp://", ""]),
    st.text("a1:@/?#=&%[] \n", max_size=4),
    st.sampled_from(["admin:{}@cam.example/video", "admin:x@cam.example/video?key={}"]),
)
def test_no_password_reaches_a_name_or_an_error(scheme, characters, template):
    try:
        address = parse_source(scheme + template.format(f"SECRET{characters}SECRET"))
        text = f"{address} {address!r}"
    except FsdetError as error:
        text = str(error)
    assert "SECRET" not in text


def test_a_misplaced_url_is_not_quoted(camera, capsys):
    parser = RedactingParser()
    parser.add_subparsers().add_parser("predict").add_argument("--tile", type=int)
    for arguments in (["predict", "--tile", camera.url], ["predict", camera.url], [camera.url]):
        with pytest.raises(SystemExit):
            parser.parse_args(arguments)
    with pytest.raises(FsdetError, match="is a live source") as raised:
        name_inputs([Path(camera.url)])
    camera.assert_no_credentials(f"{capsys.readouterr()} {raised.value}")


def test_old_frames_are_dropped_and_counted(camera):
    camera.frame_limit = 5  # FFmpeg probes the first 2 kB
    source = LiveSource(parse_source(camera.url))
    with closing(source.read_frames()) as frames:
        first = next(frames)
        camera.frame_limit = 20
        wait_until(lambda: source._received_count == 20)
        second = next(frames)
    assert first.index == read_frame_index(first.image)
    assert second.index == read_frame_index(second.image) == 19
    assert second.timestamp > first.timestamp
    assert source.dropped_frame_count == 18


@pytest.mark.parametrize("fault", ["disconnect", "stall"])
def test_a_lost_source_reconnects_without_logging_credentials(camera, caplog, monkeypatch, fault):
    monkeypatch.setattr(live, "_READ_TIMEOUT", 0.5 if fault == "stall" else 10)
    caplog.set_level(logging.NOTSET + 1)
    camera.frame_limit = 5
    source = LiveSource(parse_source(camera.url))
    av.logging.set_level(av.logging.TRACE)
    try:
        with closing(source.read_frames()) as frames:
            assert any(frame.index == 4 for frame in frames)
            camera.is_online = fault == "stall"
            wait_until(lambda: "Lost" in caplog.text)
            camera.is_online = True
            camera.frame_limit = float("inf")
            frame = next(frames)
    finally:
        av.logging.set_level(None)
    assert frame.index > 4
    if fault == "disconnect":
        assert frame.index % 25 == read_frame_index(frame.image)  # the truncated frame was not decoded
    assert source.reconnect_count == 1
    assert f"Reconnected to {camera.name}" in caplog.text
    camera.assert_no_credentials(caplog.text)


def test_a_source_that_stays_lost_is_an_error(camera):
    frames = LiveSource(parse_source(camera.url), reconnect_timeout=0.1).read_frames()
    next(frames)
    camera.is_online = False
    with pytest.raises(FsdetError, match=r"did not reconnect within 0\.1 s: Server returned 5XX"):
        list(frames)


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("password", "401 Unauthorized"),
        ("path", "404 Not Found"),
        ("image", "not an MJPEG stream"),
        ("video file", "not an MJPEG stream"),
        ("playlist", "not an MJPEG stream"),
        ("closed port", "Connection refused"),
        ("silent port", "timed out"),
    ],
)
def test_a_source_that_never_opens_is_an_error(camera, monkeypatch, fault, expected_reason):
    camera.files = {
        "/a.jpg": encode_frame(0),
        "/a.mjpeg": encode_frame(0) * 10,
        "/a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{camera.origin}/segment.ts\n".encode(),
    }
    with socket.socket() as other_server:
        other_server.bind(("127.0.0.1", 0))
        if fault == "silent port":
            other_server.listen()
            monkeypatch.setattr(live, "_OPEN_TIMEOUT", 0.2)
        url = {
            "password": camera.url.replace(PASSWORD, f"{PASSWORD}x"),
            "path": camera.url.replace("video", "other"),
            "image": f"{camera.origin}/a.jpg",
            "video file": f"{camera.origin}/a.mjpeg",
            "playlist": f"{camera.origin}/a.m3u8",
        }.get(fault, f"rtsp://admin:{PASSWORD}@127.0.0.1:{other_server.getsockname()[1]}/a")
        with pytest.raises(FsdetError, match=f"cannot be opened: .*{expected_reason}") as raised:
            next(LiveSource(parse_source(url)).read_frames())
    camera.assert_no_credentials("".join(traceback.format_exception(raised.value)))
    assert "/segment.ts" not in camera.requested_paths


def test_a_percent_encoded_password_is_decoded(camera):
    url = camera.url.replace(PASSWORD, "%68" + quote(PASSWORD[1:]))
    assert len(list(LiveSource(parse_source(url)).read_frames(max_frames=2))) == 2


def test_a_camera_index_opens_a_capture_device(monkeypatch, tmp_path):
    """FFmpeg's test pattern device stands in for a camera."""
    devices = [("testsrc=size=64x48:rate=100,realtime", "lavfi", {}), (str(tmp_path / "video1"), "v4l2", {})]
    monkeypatch.setattr(live, "_get_camera_device", devices.__getitem__)
    assert [frame.image.size for frame in LiveSource(parse_source(0)).read_frames(max_frames=2)] == [(64, 48)] * 2
    with pytest.raises(FsdetError, match="no such camera, and no file or directory named 1"):
        next(LiveSource(parse_source(1)).read_frames())
