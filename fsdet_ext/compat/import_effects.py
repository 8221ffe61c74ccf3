"""Importing PyTorch's and OpenMMLab's modules draws from `random` and sets environment variables.

Remove when those imports have no side effects.
"""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from fsdet_ext.installation import require_training_packages


@contextmanager
def preserve_random_and_environment() -> Iterator[None]:
    """Restore the state of `random` and `os.environ` on exit. Enter it before importing torch."""
    require_training_packages()
    import_module("fsdet_ext.compat.opencv")  # `cv2.imshow` needs the variables that OpenCV sets once, on import
    random_state = random.getstate()
    environment = dict(os.environ)
    try:
        yield
    finally:
        random.setstate(random_state)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
