"""Computes the class prototypes of a `CalibratedDetector`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmdet.registry import HOOKS
from mmengine import dist
from mmengine.config import ConfigDict
from mmengine.hooks import Hook
from mmengine.runner import Runner

from fsdet_ext.datasets.examples import Example, limit_per_class
from fsdet_ext.engine.checkpoints import unwrap_model
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.task_modules.inputs import list_dataset_examples

_MAX_BOXES_PER_NEGATIVE_CLASS = 30


@HOOKS.register_module()
class CalibrationHook(Hook):
    """Computes the prototypes before training, so that every checkpoint holds them, or before a test that lacks them.

    Args:
        dataset: The config of the data set whose boxes give the prototypes; by default the training set.
        novel_only: Calibrate only the data set's `novel_classes`, as DeFRCN does.
        max_per_class: The maximum number of boxes per prototype.
        rivals: The config of a data set whose other classes are negative classes: they get prototypes for the
            calibration's `ridge` regression. In a few-shot config, "base" selects the base stage's data set.
    """

    def __init__(
        self,
        dataset: dict[str, Any] | None = None,
        novel_only: bool = False,
        max_per_class: int = 100,
        rivals: dict[str, Any] | str | None = None,
    ) -> None:
        self.dataset = dataset
        self.novel_only = novel_only
        self.max_per_class = max_per_class
        self.negative_dataset = rivals

    @classmethod
    def configure(cls, hook_cfg: ConfigDict, stage: StageContext) -> ConfigDict | None:
        """Resolve `rivals="base"`. A stage whose model has no calibration does not need the hook."""
        if not stage.model.get("calibration"):
            return None
        if hook_cfg.get("rivals") == "base":
            hook_cfg.rivals = stage.base_dataset
        return hook_cfg

    def before_train(self, runner: Runner) -> None:
        self._fit_prototypes(runner, refit=runner.iter == 0)  # prototypes from `load_from` describe other data

    def before_val(self, runner: Runner) -> None:
        self._fit_prototypes(runner)

    def before_test(self, runner: Runner) -> None:
        self._fit_prototypes(runner)

    def _fit_prototypes(self, runner: Runner, refit: bool = False) -> None:
        calibration = getattr(unwrap_model(runner), "calibration", None)
        if calibration is None:
            raise FsdetError("CalibrationHook needs a model of type='CalibratedDetector' with a `calibration`.")
        if calibration.prototypes.is_fitted and not refit:
            return
        examples, metainfo = list_dataset_examples(self.dataset or runner.cfg.train_dataloader.dataset)
        classes = metainfo["classes"]
        if self.novel_only:
            examples = [example for example in examples if classes[example.label] in metainfo.get("novel_classes", ())]
        examples = limit_per_class(examples, self.max_per_class)
        if examples and calibration.ridge:
            examples += self._list_negative_examples(classes)
        calibration.fit(examples, len(classes))
        for tensor in calibration.state_dict().values():
            dist.broadcast(tensor)

    def _list_negative_examples(self, classes: Sequence[str]) -> list[Example]:
        """Return examples of the negative classes, labeled from `len(classes)` up."""
        if not self.negative_dataset:
            return []
        if isinstance(self.negative_dataset, str):
            raise FsdetError(
                f"CalibrationHook's `rivals` is {self.negative_dataset!r}. It must be the config of a data set, "
                "or 'base' in a few-shot config."
            )
        examples, metainfo = list_dataset_examples(self.negative_dataset)
        negative_labels = [label for label, name in enumerate(metainfo["classes"]) if name not in classes]
        new_labels = {label: new_label for new_label, label in enumerate(negative_labels, len(classes))}
        negatives = [example for example in examples if example.label in new_labels]
        return [
            replace(example, label=new_labels[example.label])
            for example in limit_per_class(negatives, _MAX_BOXES_PER_NEGATIVE_CLASS)
        ]
