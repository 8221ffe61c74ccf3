"""Frozen networks' outputs on disk, so that each image goes through a network once."""

import hashlib
import os
import shutil
import time
import zipfile
from collections.abc import Buffer, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fsdet_ext.engine.fingerprint import digest_network
from fsdet_ext.files import atomic_write, digest_json

_WRITE_BUDGET_FRACTION = 0.05  # of the size limit, which a process writes between two scans of the directory
_ABANDONED_SECONDS = 3600
_HEADER_BYTES = 1024  # per array, an upper bound


class FeatureCache:
    """Any number of processes may share `directory`: an entry is written atomically, and carries a checksum.

    The least recently used entries are evicted, to keep it within `max_gb` and within half of the disk's free space.
    """

    def __init__(self, directory: Path, max_gb: float, precision: str) -> None:
        self.directory = directory
        self.max_bytes = max_gb * 1e9
        self.precision = precision
        self._write_budget = 0.0  # bytes that this process may write before it scans the directory again
        self._network_keys: WeakKeyDictionary[nn.Module, tuple[list[int], str]] = WeakKeyDictionary()

    def fetch(
        self, network: nn.Module, settings: object, content: Buffer, compute: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Return `compute()`, which may depend only on `network`, on JSON `settings` and on an image's `content`."""
        key = digest_json([self._get_network_key(network), self.precision, settings])
        path = self.directory / f"{key}-{hashlib.sha256(content).hexdigest()[:32]}.npz"
        with suppress(OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError), path.open("rb") as file:
            arrays = list(np.load(file).values())
            with suppress(OSError):  # another user's entry
                os.utime(path)
            return [torch.from_numpy(array).to(next(network.parameters()).device) for array in arrays]
        outputs = list(compute())
        if self._reserve_space(sum(output.nbytes + _HEADER_BYTES for output in outputs)):
            with atomic_write(path) as partial_path, partial_path.open("wb") as entry:
                np.savez(entry, *(output.cpu().numpy() for output in outputs))
        return outputs

    def fetch_batch(
        self, network: nn.Module, settings: object, inputs: Tensor, compute: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Return `compute(inputs)` for a batch of images, with one entry per image."""
        outputs = [
            self.fetch(
                network, [settings, image.shape], image.contiguous().numpy(force=True).data, partial(compute, image)
            )
            for image in inputs.split(1)
        ]
        return list(map(torch.cat, zip(*outputs, strict=True)))

    def _get_network_key(self, network: nn.Module) -> str:
        versions = [parameter._version for parameter in network.parameters()]  # an in-place change raises one
        if network not in self._network_keys or self._network_keys[network][0] != versions:
            self._network_keys[network] = versions, digest_network(network)
        return self._network_keys[network][1]

    def _reserve_space(self, size: int) -> bool:
        if size > self._write_budget:
            entries = self._scan_entries()
            used_bytes = sum(entry_size for _, entry_size, _ in entries)
            limit = min(self.max_bytes, (used_bytes + shutil.disk_usage(self.directory).free) / 2)
            if size > limit:
                return False
            self._write_budget = max(size, _WRITE_BUDGET_FRACTION * limit)
            for _, entry_size, path in sorted(entries):
                if used_bytes + self._write_budget <= limit:
                    break
                path.unlink(missing_ok=True)
                used_bytes -= entry_size
        self._write_budget -= size
        return True

    def _scan_entries(self) -> list[tuple[float, int, Path]]:
        """Return each entry's (time of last use, size, path), and delete the partial files of killed writers."""
        self.directory.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # another process evicted it
                status = path.stat()
                if path.suffix == ".npz":
                    entries.append((status.st_mtime, status.st_size, path))
                elif path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        return entries
