"""mmcv's compiled ops read a channels-last input as if it were contiguous, and return wrong values without an error.

Can be removed when mmcv checks the strides.
"""

from torch import nn


def use_torchvision_roi_align(model: nn.Module) -> None:
    """Switch the average RoIAlign layers of `model` to torchvision's kernel, which accepts any memory format."""
    from mmcv.ops import RoIAlign

    for module in model.modules():
        if isinstance(module, RoIAlign) and module.pool_mode == "avg":
            module.use_torchvision = True


def supports_channels_last(model: nn.Module) -> bool:
    """Return whether no layer of `model` calls a compiled mmcv op."""
    return not any(
        any(base.__module__.startswith("mmcv.ops") for base in type(module).__mro__)
        and not getattr(module, "use_torchvision", False)
        for module in model.modules()
    )
