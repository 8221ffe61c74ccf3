"""Few-shot detection for MMDetection, and few-shot classification for MMPretrain.

`import fsdet_ext.det` and `import fsdet_ext.cls` register the components. This module does not import torch.
"""

from fsdet_ext.apis.fitting import fit
from fsdet_ext.apis.loading import load
from fsdet_ext.compat import mmcv_ext
from fsdet_ext.errors import FsdetError
from fsdet_ext.version import __version__

__all__ = ["FsdetError", "__version__", "fit", "load"]

mmcv_ext.install()
