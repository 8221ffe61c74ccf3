"""The classification task."""

import fsdet_ext.cls  # noqa: F401 (registers the components)
