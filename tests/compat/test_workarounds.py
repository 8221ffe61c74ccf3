import runpy
import sys

import pytest

from fsdet_ext.compat import multimodal, opencv
from fsdet_ext.errors import FsdetError


@pytest.mark.parametrize(("version", "is_enabled"), [("4.44.0", True), ("5.1.0", False)])
def test_multimodal_models_are_disabled_only_for_transformers_5(monkeypatch, version, is_enabled):
    from mmpretrain.utils import dependency

    monkeypatch.setattr(dependency, "WITH_MULTIMODAL", True)
    monkeypatch.setattr(multimodal, "version", lambda name: version)
    multimodal.install()
    assert dependency.WITH_MULTIMODAL is is_enabled


def test_an_opencv_import_error_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(FsdetError, match="libgl1"):
        runpy.run_path(opencv.__file__)
