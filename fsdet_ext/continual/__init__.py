"""Continual learning from video. Importing this package registers its components, and those of `fsdet_ext.det`:

custom_imports = dict(imports=["fsdet_ext.continual"])
"""

import fsdet_ext.det  # noqa: F401 (must precede mmdet)
from fsdet_ext.continual.partial_labels import PartialAssigner
from fsdet_ext.continual.reviewers.base import NoReviewer, Reviewer
from fsdet_ext.continual.reviewers.ellipse import EllipseReviewer
from fsdet_ext.continual.reviewers.prototype import PrototypeReviewer
from fsdet_ext.datasets.transforms.blur import RandomBlur
from fsdet_ext.engine.hooks.guidance_hook import GuidanceHook
from fsdet_ext.models.dense_heads.prelu_rpn_head import PReLURPNHead
from fsdet_ext.models.detectors.mcnn import MCNN

__all__ = [
    "MCNN",
    "EllipseReviewer",
    "GuidanceHook",
    "NoReviewer",
    "PReLURPNHead",
    "PartialAssigner",
    "PrototypeReviewer",
    "RandomBlur",
    "Reviewer",
]
