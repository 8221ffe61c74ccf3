"""What a component can declare to the stage driver, so that the driver knows no hook or model by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from mmengine.config import Config, ConfigDict
from torch import Tensor


@dataclass(frozen=True)
class StageContext:
    """The data of one stage (base training, fine-tuning or testing) that a hook can request.

    Attributes:
        model: The stage's model config. Components that the stage does not use are already None.
        is_training: False in a test.
        base_dataset: A dataset config, without a pipeline, of the base classes' training images. None in the base
            stage, in a task without base classes, and in a test that reuses the stored calibration.
        bank: `few_shot.bank`, a directory with one subdirectory of images per class.
        cache_dir: The config's `cache_dir`. None selects the default cache directory.
        unseen_base_classes: The base classes that the base model was not trained on.
        validation_dataloader: A dataloader config of the validation classes. None if there are none.
        validation_episode: The `way`, `shot` and `queries` of an episode of those classes.
    """

    model: ConfigDict
    is_training: bool = True
    base_dataset: dict[str, str] | None = None
    bank: str | None = None
    cache_dir: str | None = None
    unseen_base_classes: Sequence[str] = ()
    validation_dataloader: ConfigDict | None = None
    validation_episode: dict[str, int] | None = None


@runtime_checkable
class ConfigurableHook(Protocol):
    """A hook in `custom_hooks` that needs data from the stage."""

    @classmethod
    def configure(cls, hook_cfg: ConfigDict, stage: StageContext) -> ConfigDict | None:
        """Return `hook_cfg`, which is a copy, completed. Return None, which is logged, if the hook has no work."""


@runtime_checkable
class ConfigurableModel(Protocol):
    """A model whose settings determine others, such as the input size in the pipelines."""

    @classmethod
    def complete_config(cls, cfg: Config) -> None:
        """Update `cfg` in place. Must be idempotent."""


@runtime_checkable
class ClassResizable(Protocol):
    """A detector with per-class tensors other than the classifier and regressor rows of mmdet's heads."""

    def resize_class_state(
        self, state: dict[str, Tensor], old_classes: Sequence[str], new_classes: Sequence[str]
    ) -> dict[str, Tensor]:
        """Return `state`, of a detector of `old_classes`, with those tensors rearranged for `new_classes`."""
