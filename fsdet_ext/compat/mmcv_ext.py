"""mmdet imports `mmcv._ext`, the compiled ops, which `mmcv-lite` lacks. Provide a stub module if it is absent.

Remove when compiled mmcv installs on current PyTorch without a compiler.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

NAME = "mmcv._ext"
ORIGIN = "fsdet_ext stub"


class _StubImporter(Loader):
    """Last on `sys.meta_path`, so it is used only if there is no compiled module."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(NAME, self, origin=ORIGIN) if fullname == NAME else None

    def exec_module(self, module: ModuleType) -> None:
        from fsdet_ext.compat import mmcv_ops

        def get_missing_op(name: str) -> Callable[..., Any]:
            if name.startswith("__"):
                raise AttributeError(name)
            # mmcv looks up every op on import, so the error is deferred to the call.
            return lambda *args, **kwargs: mmcv_ops.raise_unsupported(f"The op {name!r}")

        vars(module).update({op.__name__: op for op in mmcv_ops.OPS}, __getattr__=get_missing_op)


def is_compiled() -> bool:
    spec = find_spec(NAME)
    return spec is not None and spec.origin != ORIGIN


def install() -> None:
    if not any(isinstance(finder, _StubImporter) for finder in sys.meta_path):
        sys.meta_path.append(_StubImporter())
