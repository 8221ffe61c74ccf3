import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from fsdet_ext.engine.feature_cache import FeatureCache


class RecordingFetcher:
    """Fetches 40 kB for a number, and records which numbers it had to compute."""

    def __init__(self, directory, max_gb=1.0, precision="fp32"):
        self.cache = FeatureCache(directory, max_gb, precision)
        self.computed = []
        self.network = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(self.network.weight)

    def __call__(self, number, settings=None):
        def compute():
            self.computed.append(number)
            return [torch.full((10_000,), float(number))]

        (features,) = self.cache.fetch(self.network, settings, str(number).encode(), compute)
        assert torch.equal(features, torch.full((10_000,), float(number)))


def test_the_key_is_content_weights_settings_and_precision(tmp_path):
    fetch = RecordingFetcher(tmp_path)
    for number in (1, 2, 1):
        fetch(number)
    assert fetch.computed == [1, 2]
    fetch(1, settings=[448])
    fetch.network.load_state_dict({"weight": torch.zeros(1, 1)})
    fetch(1)
    assert fetch.computed == [1, 2, 1, 1]
    for precision, expected in (("fp32", []), ("bf16", [1])):
        (other := RecordingFetcher(tmp_path, precision=precision))(1)
        assert other.computed == expected


@pytest.mark.parametrize("corrupt", [lambda b: b[:900], lambda b: b"", lambda b: b[:9000] + bytes(64) + b[9064:]])
def test_a_corrupt_entry_is_computed_again(tmp_path, corrupt):
    (fetch := RecordingFetcher(tmp_path))(7)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    fetch(7)
    fetch(7)
    assert fetch.computed == [7, 7]


def test_the_cap_holds_and_drops_what_was_used_longest_ago(tmp_path):
    fetch = RecordingFetcher(tmp_path, max_gb=130e-6)  # three entries
    for number in (1, 2, 3, 1, 4, 1, 3, 2):
        fetch(number)
        time.sleep(0.012)  # a tick of the file system's clock
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 130_000
    assert fetch.computed == [1, 2, 3, 4, 2]
    (tiny := RecordingFetcher(tmp_path / "tiny", max_gb=1e-6))(1)
    assert tiny.computed == [1] and not list((tmp_path / "tiny").iterdir())


def test_only_old_leftovers_are_cleared_away(tmp_path):
    old, fresh, foreign = (tmp_path / name for name in (".a.partial", ".b.partial", "notes.txt"))
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    RecordingFetcher(tmp_path)(1)
    assert [path.exists() for path in (old, fresh, foreign)] == [False, True, True]


WRITER = """
import itertools, sys, torch
from pathlib import Path
from fsdet_ext.engine.feature_cache import FeatureCache
cache, network = FeatureCache(Path(sys.argv[1]), 400e-6, "fp32"), torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(network.weight)
for count in itertools.count():
    expected = torch.full((10_000,), float(count % 20))
    assert torch.equal(cache.fetch(network, None, str(count % 20).encode(), lambda: [expected])[0], expected)
    if count == 40:
        print(flush=True)
"""


def test_two_writers_that_evict_each_other_and_a_kill(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            fetch = RecordingFetcher(tmp_path, max_gb=400e-6)
            for count in range(200):
                fetch(count * 7 % 20)
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL  # it met no error of its own
    whole = len(list(tmp_path.glob("*.npz")))
    after = RecordingFetcher(tmp_path)
    for number in range(20):
        after(number)
    assert 0 < whole <= 11 and len(after.computed) == 20 - whole
