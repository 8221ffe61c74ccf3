"""`fsdet add` and `model.add`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.fitting import get_preset, open_fit_config, read_validated_data
from fsdet_ext.apis.loading import PathArgument, build_predictor
from fsdet_ext.apis.tasks import get_task
from fsdet_ext.compat.import_effects import preserve_random_and_environment
from fsdet_ext.engine.precision import use_device
from fsdet_ext.engine.process_state import preserve_process_state

if TYPE_CHECKING:
    from fsdet_ext.apis.torch_predictor import TorchPredictor
    from fsdet_ext.engine.model_file import StoredModel


def add_data(
    stored: StoredModel,
    source: Path,
    data: PathArgument,
    images: PathArgument | None = None,
    negatives: PathArgument | None = None,
    partial_labels: bool = False,
    cfg_options: Sequence[str] = (),
    device: str | None = None,
    batch_size: int | None = None,
) -> TorchPredictor[Any]:
    """Return a new model that has also learned from `data`, with its `score_changes`. The arguments are `fit`'s."""
    with preserve_random_and_environment(), preserve_process_state(), use_device(device):
        model = build_predictor(stored, source, batch_size=batch_size)
        user_data = read_validated_data(data, images, negatives, task=model.task)
        with open_fit_config(
            model.task, data, images, negatives, partial_labels, cfg_options, batch_size, get_preset(stored)
        ) as cfg:
            new_stored, score_changes = get_task(model.task).add(model, user_data, cfg)
        new_model = build_predictor(new_stored, Path("The new model"), batch_size=batch_size)
    new_model.score_changes = score_changes
    return new_model
