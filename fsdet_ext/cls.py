"""Few-shot classification. Importing this module registers its components in mmpretrain:

custom_imports = dict(imports=["fsdet_ext.cls"])
"""

import fsdet_ext.engine  # noqa: F401 (installs the workarounds that mmpretrain's import needs)
from fsdet_ext.registration import import_modules

import_modules(
    "datasets.episodic_dataset",
    "datasets.transforms.loading",
    "engine.hooks.keep_best_hook",
    "models.backbones",
    "models.classifiers",
    "models.cls_heads",
    "models.necks.channel_attention",
)
