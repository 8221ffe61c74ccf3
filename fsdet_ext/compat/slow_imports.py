"""Importing mmdet takes most of a short command's time.

Remove when mmdet imports its modules lazily.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

# None makes an optional import fail. The last module would import pyplot.
_TRACKING_MODULE_STUBS = {
    "sklearn": None,
    "mmpretrain": None,
    "mmdet.utils.mot_error_visualize": SimpleNamespace(imshow_mot_errors=None),
}


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Imports create a million objects and no garbage, which the collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def skip_tracking_imports() -> Iterator[None]:
    """Stub the modules that only mmdet's trackers use. This breaks the trackers, so only the command line calls it."""
    modules: Any = sys.modules
    stubs = {name: stub for name, stub in _TRACKING_MODULE_STUBS.items() if name not in modules}
    modules.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            del modules[name]
