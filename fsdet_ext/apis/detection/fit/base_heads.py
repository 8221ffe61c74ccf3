"""The base-trained modules from which `fit` starts: the bundled ones, or the head of the model that `load_from` names.

tools/build_head.py and tools/build_pixel_branch.py write the bundled files, and docs/fit.md credits their data. No
benchmark config uses them.
"""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from fsdet_ext.engine.model_file import StoredModel, read_model_file
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.pixel.branch import PixelBranch

PATH = Path(__file__).with_name("head.safetensors")
PIXEL_BRANCH_PATH = Path(__file__).with_name("pixel_branch.safetensors")
PREFIX = "heads.0."
ADAPTER_PREFIX = "adapter."  # the feature adapter is specific to one data set and its classes


def convert_to_base_state(model: StoredModel) -> dict[str, Tensor]:
    """Return the state of a frozen detector's encoder and first head, without the adapter."""
    return {
        name: tensor
        for name, tensor in model.state.items()
        if name.startswith(("backbone.", PREFIX)) and not name.startswith(PREFIX + ADAPTER_PREFIX)
    }


def read_base_head(path: str | None = None, backbone: str | None = None) -> dict[str, Tensor]:
    """Return the state of a frozen detector's first head, which must have been trained on `backbone`."""
    source = Path(path).expanduser() if path else PATH
    model = read_model_file(source)
    state = {
        name.removeprefix(PREFIX): tensor.float()
        for name, tensor in convert_to_base_state(model).items()
        if name.startswith(PREFIX)
    }
    if not state or backbone not in (None, model.info["model"]["backbone"].get("name")):
        raise FsdetError(
            f"{source} holds no frozen detector's head for {backbone}. Train one with a config from fsod/frozen, "
            "and pass its model file as `load_from`."
        )
    return state


def load_base_branch(branch: PixelBranch) -> None:
    """Load the bundled class-agnostic weights. Every class starts with their one classifier."""
    state = branch.state_dict()
    for name, tensor in load_file(PIXEL_BRANCH_PATH).items():
        value = tensor.expand_as(state[name]) if name.startswith("head.classifier.") else tensor
        if name not in state or state[name].shape != value.shape:
            raise FsdetError("The bundled pixel branch fits only the default model.pixel_branch.backbone and channels.")
        state[name].copy_(value)


def matches_bundled_head(detector: FrozenDetector) -> bool:
    """Return whether the detector's heads can be trained again from the bundled one."""
    settings = read_model_file(PATH).info["model"]
    has_same_width = detector.heads[0].proposal_head.channels == settings["channels"]
    return has_same_width and detector.backbone.name == settings["backbone"]["name"]
