"""mmengine depends on `opencv-python`, which needs desktop libraries that servers and containers lack.

Import `cv2` from here, so that the error names the fix.
Remove when mmengine and mmcv depend on the headless build.
"""

from fsdet_ext.errors import FsdetError

try:
    import cv2
except ImportError as error:
    raise FsdetError(
        f"OpenCV does not load ({error}). Run `apt-get install libgl1 libglib2.0-0`, or, without root, "
        "`pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless`."
    ) from error

__all__ = ["cv2"]
