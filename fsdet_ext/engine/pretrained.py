"""Pretrained weights: a timm model's name on the Hugging Face hub, or a local file."""

from pathlib import Path
from typing import Any

import timm
from mmengine.registry import WEIGHT_INITIALIZERS
from safetensors.torch import load_file
from torch import Tensor, nn

from fsdet_ext.compat.checkpoint_loader import load_checkpoint
from fsdet_ext.engine.hub import fetch_hub_weights
from fsdet_ext.errors import FsdetError, format_list

_RESIDUAL_SCALE = 0.1  # at 1, a deep random network with frozen batch norm overflows


def is_pretrained_name(name: str) -> bool:
    """Return whether timm has weights of this name: an architecture and a tag, such as resnet50.a1_in1k."""
    return timm.is_model(name) and name in timm.list_pretrained(name.partition(".")[0] + ".*")


def create_network(name: str, **options: Any) -> Any:
    """Return a frozen timm network with random weights."""
    if ":" in name or not timm.is_model(name):  # a prefix such as hf-hub: would fetch a config
        raise FsdetError(f"{name!r} is not a timm model. Try convnext_tiny.fb_in22k_ft_in1k.")
    if "." in name and not is_pretrained_name(name):
        raise FsdetError(f"timm has no weights named {name!r}. Try convnext_tiny.fb_in22k_ft_in1k.")
    return timm.create_model(name, **options).requires_grad_(False).eval()


def resolve_weights_name(network: Any, weights: str | None) -> str | None:
    """Return `weights`, with "pretrained" replaced by timm's name for the default weights of `network`."""
    cfg = network.pretrained_cfg
    return f"{cfg['architecture']}.{cfg.get('tag')}" if weights == "pretrained" else weights


def fetch_weights(weights: str) -> Path:
    """Return the local file of `weights`: a path, or timm's name for pretrained weights."""
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if not is_pretrained_name(weights):
        raise FsdetError(f"{weights!r} is neither a file nor timm's name for pretrained weights (resnet50.a1_in1k).")
    return fetch_hub_weights(weights)


def read_pretrained_state(weights: str) -> dict[str, Tensor]:
    path = fetch_weights(weights)
    state: Any = load_file(path, backend="pread") if path.suffix == ".safetensors" else load_checkpoint(path)
    return state.get("state_dict", state)


def load_pretrained(module: nn.Module, weights: str, headless: bool = False, truncated: bool = False) -> None:
    """Load every tensor of `module`, which may be a submodule of the pretrained network, or raise FsdetError.

    Args:
        headless: Whether `module` is a timm network whose head lacks the classifier, but may have a norm layer.
        truncated: Whether `module` omits the network's last stages.
    """
    state = read_pretrained_state(weights)
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
    prelu_keys = {f"{name}.weight" for name, child in module.named_modules() if isinstance(child, nn.PReLU)}
    skipped_keys = {key for key in shapes if key.endswith("num_batches_tracked")} | (prelu_keys - state.keys())
    expected_keys = [key for key in shapes if key not in skipped_keys]
    mismatches = [key for key in expected_keys if key not in state or state[key].shape != shapes[key]]
    # A deeper ResNet has every key of a shallower one, so only its additional blocks reveal the mismatch.
    child_names = {key.partition(".")[0] for key in shapes} - ({"head"} if headless else set())
    if not truncated:
        mismatches += [key for key in state if key not in shapes and key.partition(".")[0] in child_names]
    if mismatches:
        raise FsdetError(
            f"The weights {weights} do not fit this {type(module).__name__}: {format_list(mismatches, 3)}."
        )
    module.load_state_dict({key: state[key] for key in expected_keys}, strict=False)


@WEIGHT_INITIALIZERS.register_module()
class TimmWeights:
    """An `init_cfg` for mmdet's ResNet and ResLayer, whose names match timm's. `weights=None` leaves them random."""

    def __init__(self, weights: str | None, **_: Any) -> None:
        self.weights = weights

    def __call__(self, module: nn.Module) -> None:
        if self.weights is not None:
            load_pretrained(module, self.weights)
            return
        for block in module.modules():
            last_norm = getattr(block, "bn3", None) or getattr(block, "bn2", None)
            if last_norm is not None:
                nn.init.constant_(last_norm.weight, _RESIDUAL_SCALE)
