"""The rows of tools/benchmark.py."""

import fsdet_ext.det  # noqa: F401 (must precede mmdet)
