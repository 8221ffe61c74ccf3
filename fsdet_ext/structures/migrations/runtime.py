"""Names that release 0.1.0 stored for pipelines, optimizers, schedulers and hooks."""

from typing import Any

_COMPONENT_NAMES = {"LoadPicture": "LoadImage"}


def migrate_block(block: dict[str, Any]) -> dict[str, Any]:
    return block | {"type": _COMPONENT_NAMES.get(block["type"], block["type"])}


def migrate_optimizer_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return one parameter's state under PyTorch's names, if it is MuonAdam's."""
    if not {"steps", "mean"} <= state.keys():
        return state
    if "square" not in state:
        return {"exp_avg": state["mean"]}
    step = state["mean"].new_tensor(state["steps"])
    return {"step": step, "exp_avg": state["mean"], "exp_avg_sq": state["square"]}
