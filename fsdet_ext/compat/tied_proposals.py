"""mmdet's RPN sorts its anchors with an unstable sort, and their scores tie wherever its hidden layer outputs zeros.

Which of them survive NMS then depends on the processor, and differs from the ONNX export. Can be removed when mmdet's
sort is stable.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _StableSortMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"stable": True} if func is Tensor.sort else {}))


class StableSort(nn.Module):
    """An `RPNHead`'s mixin that ranks tied anchors by index, as ONNX's TopK does."""

    def predict_by_feat(self, *args: Any, **kwargs: Any) -> Any:
        with _StableSortMode():
            return super().predict_by_feat(*args, **kwargs)  # type: ignore[misc]
