"""The process-wide state that training changes, and that a library call must restore."""

import multiprocessing
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer

from fsdet_ext.compat.import_effects import preserve_random_and_environment
from fsdet_ext.compat.opencv import cv2


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore on exit, also after an error, all that mmengine's Runner and the seeding of a run set globally."""
    with ExitStack() as stack:
        stack.enter_context(preserve_random_and_environment())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))

        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
        multiprocessing.set_start_method(None, force=True)  # or the Runner warns that it overrides the caller's
        if sys.platform != "win32":
            import resource

            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))

        for flag in ("benchmark", "deterministic"):
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        stack.callback(
            _restore_determinism,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

        # The newest instance of each class is the "current" one, through which the caller's Runner builds and logs.
        for manager in (DefaultScope, MMLogger, MessageHub, Visualizer):
            stack.callback(_restore_instances, manager, manager._instance_dict.copy())
        yield


def _restore_determinism(enabled: bool, warn_only: bool) -> None:
    if enabled != torch.are_deterministic_algorithms_enabled() or warn_only:  # the call imports torch._inductor
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _restore_instances(manager: Any, saved: Mapping[str, Any]) -> None:
    for name, instance in manager._instance_dict.items():
        if name not in saved and isinstance(instance, MMLogger):
            for handler in instance.handlers:
                handler.close()
    manager._instance_dict = saved
