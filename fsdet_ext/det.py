"""Few-shot detection. Importing this module registers its components in mmdet:

custom_imports = dict(imports=["fsdet_ext.det"])
"""

import fsdet_ext.engine  # noqa: F401 (installs the workarounds that mmdet's import needs)
from fsdet_ext.datasets.box_list_dataset import BoxListDataset
from fsdet_ext.engine.hooks.calibration_hook import CalibrationHook
from fsdet_ext.engine.hooks.gradient_control_hook import GradientControlHook
from fsdet_ext.engine.hooks.guidance_hook import GuidanceHook
from fsdet_ext.engine.hooks.prototype_hook import PrototypeHook
from fsdet_ext.engine.hooks.sample_amplification_hook import SampleAmplificationHook
from fsdet_ext.evaluation.few_shot_metric import FewShotMetric
from fsdet_ext.models.detectors.calibrated_detector import CalibratedDetector
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.detectors.mcnn import MCNN
from fsdet_ext.models.detectors.realtime_detector import RealtimeDetector
from fsdet_ext.models.necks.sample_amplification import SampleAmplificationNeck
from fsdet_ext.models.pixel.branch import PixelBranch
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.models.roi_heads.calibration import ClassificationCalibration
from fsdet_ext.registration import import_modules

__all__ = [
    "MCNN",
    "BoxListDataset",
    "CalibratedDetector",
    "CalibrationHook",
    "ClassificationCalibration",
    "FewShotMetric",
    "FrozenDetector",
    "GradientControlHook",
    "GuidanceHook",
    "PixelBranch",
    "PrototypeHead",
    "PrototypeHook",
    "RealtimeDetector",
    "SampleAmplificationHook",
    "SampleAmplificationNeck",
]

import_modules(
    "datasets.batch_sampler",
    "datasets.transforms",
    "engine.hooks.visualization_hook",
    "models.backbones.frozen_encoder",
    "models.backbones.mobilenet",
    "models.dense_heads",
    "models.detectors",
    "models.necks.top_down",
    "models.roi_heads",
)
