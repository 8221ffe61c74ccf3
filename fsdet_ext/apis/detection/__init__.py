"""The detection task."""

import fsdet_ext.det  # noqa: F401 (registers the components)
