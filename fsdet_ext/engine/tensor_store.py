"""Holds any number of tensors in bounded memory."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

type TensorLoader = Callable[[], Tensor]

MAX_RESIDENT_BYTES = 512 << 20


class TensorStore:
    """Keeps the first `MAX_RESIDENT_BYTES` in memory, and the rest in an unnamed temporary file in `directory`.

    Without a `directory`, everything stays in memory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self.resident_bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def add(self, tensor: Tensor, as_half: bool = False) -> TensorLoader:
        """Return a function that returns `tensor` on its device. `as_half` stores it rounded to fp16."""
        device = tensor.device
        dtype = tensor.dtype
        stored = tensor.half() if as_half else tensor
        if self.directory is None or self.resident_bytes + stored.nbytes <= MAX_RESIDENT_BYTES:
            self.resident_bytes += stored.nbytes
            return lambda: stored.to(dtype)
        with self._lock:
            file = self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile(dir=self.directory))  # noqa: SIM115
            offset = file.seek(0, 2)
            np.save(file, stored.cpu().numpy())

        def read_tensor() -> Tensor:
            with self._lock:
                file.seek(offset)
                array = np.load(file)
            return torch.from_numpy(array).to(device, dtype)

        return read_tensor
