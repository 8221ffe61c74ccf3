"""mmengine's Runner looks for mmcv's ops with `pkgutil.find_loader`, which Python 3.14 removed.

Remove when mmengine uses `importlib.util.find_spec`.
"""

import pkgutil
from importlib.util import find_spec


def install() -> None:
    vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))
