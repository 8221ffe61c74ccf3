"""An update in a child process: training's global settings, memory and crashes then cannot affect predictions."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from fsdet_ext.continual.corrections.update import UpdateSettings, run_update
from fsdet_ext.deploy.server.label_studio.store import Correction
from fsdet_ext.errors import FsdetError

log = logging.getLogger(__name__)

_NICENESS = 5  # predictions get three quarters of a contended core


def start_update(settings: UpdateSettings, corrections: Sequence[Correction], images_directory: Path) -> BaseProcess:
    context = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork
    process = context.Process(target=_run_child, args=(settings, corrections, images_directory))
    process.start()
    return process


def _run_child(settings: UpdateSettings, corrections: Sequence[Correction], images_directory: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # as in a command; mmengine warns if it is already set
    if sys.platform != "win32":
        os.nice(_NICENESS)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("fsdet: %(message)s"))
    package_log = logging.getLogger("fsdet_ext")
    package_log.addHandler(handler)
    package_log.setLevel(logging.INFO)
    try:
        run_update(settings, corrections, images_directory)
    except (FsdetError, OSError) as error:
        log.error("%s", error)
        sys.exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
