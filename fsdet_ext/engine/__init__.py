"""Running and storing models, whatever their task. Importing this package registers its components in mmengine."""

from fsdet_ext import compat
from fsdet_ext.registration import import_modules

compat.install()
import_modules(
    "compat.cpu_distributed",
    "datasets.samplers",
    "engine.hooks.checkpoint_hook",
    "engine.loop",
    "engine.model_file_loader",
    "engine.optimizers.guarded_wrapper",
    "engine.optimizers.muon",
    "engine.optimizers.scheduler",
    "engine.pretrained",
)
