"""The amplification bank (Huang, Dou and Xiao, 2024, equation 5): class means under the base-trained backbone."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import HOOKS
from mmengine.config import ConfigDict
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fsdet_ext.datasets.examples import Example, group_by_image, limit_per_class, list_directory_examples
from fsdet_ext.datasets.media.images import crop_image
from fsdet_ext.engine.checkpoints import unwrap_model
from fsdet_ext.engine.components import find_components
from fsdet_ext.engine.fingerprint import digest_functions, digest_network
from fsdet_ext.engine.model_file import write_tensors
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import digest_files, digest_json, get_cache_directory
from fsdet_ext.models.layers.prototypes import Prototypes
from fsdet_ext.models.necks.sample_amplification import SampleAmplificationNeck
from fsdet_ext.models.task_modules.inputs import convert_image_to_tensor, list_dataset_examples, normalize_images
from fsdet_ext.visualization.progress import track_progress

_BATCH_SIZE = 16
_CHECKPOINT_KEY = "amplification_bank"


@HOOKS.register_module()
class SampleAmplificationHook(Hook):
    """Builds the bank before fine-tuning, or reads it from the cache, and sets it on `SampleAmplificationNeck`.

    Args:
        bank: A directory with one subdirectory of images per class, or the config of a detection data set, whose
            boxes are cropped. In a few-shot config, the default is the base stage's data set.
        size: The height and width to which a bank image is resized.
        max_per_class: The maximum number of images per prototype.
        cache: The cache directory. None selects the default.
    """

    def __init__(
        self,
        bank: str | dict[str, Any] | None = None,
        size: int = 224,
        max_per_class: int = 100,
        cache: str | None = None,
    ) -> None:
        if bank is None:
            raise FsdetError(
                "SampleAmplificationHook needs `bank`: a directory of class directories, or a data set's config."
            )
        self.bank = bank
        self.size = size
        self.max_per_class = max_per_class
        self.cache_directory = cache
        self._bank_state: dict[str, Tensor] | None = None
        self._handle: RemovableHandle | None = None

    @classmethod
    def configure(cls, hook_cfg: ConfigDict, stage: StageContext) -> ConfigDict | None:
        """Fill in `bank` and `cache`. A stage whose model has no `SampleAmplificationNeck` does not need the hook."""
        neck = stage.model.get("neck")
        neck_classes = find_components(neck["type"], "mmdet") if isinstance(neck, dict) else ()
        if not any(SampleAmplificationNeck in getattr(neck_class, "__mro__", ()) for neck_class in neck_classes):
            return None
        hook_cfg.bank = stage.bank or hook_cfg.get("bank") or stage.base_dataset
        hook_cfg.cache = hook_cfg.get("cache") or stage.cache_dir
        return hook_cfg

    def before_train(self, runner: Runner) -> None:
        detector = unwrap_model(runner)
        neck = getattr(detector, "neck", None)
        if not isinstance(neck, SampleAmplificationNeck):
            raise FsdetError("SampleAmplificationHook needs model.neck = dict(type='SampleAmplificationNeck').")
        if self._bank_state is None or runner.iter == 0:
            self._bank_state = run_on_rank_zero(lambda: self._load_or_build_bank(detector, runner))
        bank = [Prototypes() for _ in {key.partition(".")[0] for key in self._bank_state}]
        nn.ModuleList(bank).to(detector.data_preprocessor.device).load_state_dict(self._bank_state)
        examples, _ = list_dataset_examples(runner.train_dataloader.dataset)
        neck.set_bank(bank, shots=len(examples) / max(1, len({example.label for example in examples})))
        self._handle = detector.register_forward_pre_hook(record_valid_ratios, with_kwargs=True)
        class_count = len(bank[0].means)
        runner.logger.info(
            f"Amplifying {neck.probability:.0%} of the images, each towards {neck.count_neighbors(class_count)} "
            f"of the bank's {class_count} classes."
        )

    def after_train(self, runner: Runner) -> None:
        unwrap_model(runner).neck.clear_bank()
        if self._handle is not None:
            self._handle.remove()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = self._bank_state  # a resumed run no longer has the backbone that built it

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._bank_state = checkpoint.get(_CHECKPOINT_KEY)

    def _load_or_build_bank(self, detector: BaseDetector, runner: Runner) -> dict[str, Tensor]:
        """Return the bank's state dict, from the cache if it is there."""
        if isinstance(self.bank, str):
            examples = list_directory_examples(Path(self.bank))
        else:
            examples, _ = list_dataset_examples(self.bank)
        examples = limit_per_class(examples, self.max_per_class)
        if not examples:
            raise FsdetError("The amplification bank's data set holds no box.")
        key = [
            digest_functions(build_bank, group_by_image, crop_image, normalize_images),
            digest_network(detector.backbone),
            digest_network(detector.data_preprocessor),
            {name: runner.cfg.model.get(name) for name in ("backbone", "data_preprocessor")},
            runner.cfg.get("precision"),
            self.size,
            [(example.label, example.box) for example in examples],
            digest_files([example.path for example in examples]),
        ]
        path = get_cache_directory(self.cache_directory) / "banks" / f"{digest_json(key)}.safetensors"
        if path.is_file():
            runner.logger.info(f"Reusing the amplification bank {path}")
        else:
            write_tensors(path, build_bank(detector, examples, self.size).cpu().state_dict())
        return load_file(path, backend="pread")


def record_valid_ratios(detector: BaseDetector, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A detector's forward pre-hook that tells its neck how much of each image of the batch is padding."""
    arguments = dict(zip(("inputs", "data_samples"), args, strict=False)) | kwargs
    height, width = arguments["inputs"].shape[-2:]
    shapes = [sample.img_shape for sample in arguments.get("data_samples") or ()]
    detector.neck.valid_ratios = [(shape[0] / height, shape[1] / width) for shape in shapes]


@torch.no_grad()
def build_bank(detector: BaseDetector, examples: Sequence[Example], size: int) -> nn.ModuleList:
    """Return one `Prototypes` per feature map of the backbone, over the classes that have examples."""
    preprocessor = detector.data_preprocessor
    was_training = detector.backbone.training
    detector.backbone.eval()
    crops = _iterate_crops(examples, size)
    pooled_batches = []
    for _ in track_progress(range(math.ceil(len(examples) / _BATCH_SIZE)), "Building the amplification bank"):
        images = torch.stack(list(islice(crops, _BATCH_SIZE))).to(preprocessor.device)
        feature_maps = detector.backbone(normalize_images(images, preprocessor))
        pooled_batches.append([feature_map.float().mean((2, 3)) for feature_map in feature_maps])
    detector.backbone.train(was_training)
    labels = torch.tensor([example.label for example in examples], device=preprocessor.device)
    classes, labels = labels.unique(return_inverse=True)
    bank = nn.ModuleList()
    for features in zip(*pooled_batches, strict=True):
        prototypes = Prototypes()
        prototypes.fit(torch.cat(features), labels, len(classes))
        bank.append(prototypes)
    return bank


def _iterate_crops(examples: Sequence[Example], size: int) -> Iterator[Tensor]:
    for image, group in group_by_image(examples):
        for example in group:
            crop = crop_image(image, example.box or (0, 0, *image.size))
            yield convert_image_to_tensor(crop.resize((size, size), Image.Resampling.BILINEAR))
