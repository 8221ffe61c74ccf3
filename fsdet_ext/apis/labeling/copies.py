"""The copy of an image that a user labels."""

import io
from pathlib import Path

from PIL import Image

from fsdet_ext.datasets.media.decoding import open_image
from fsdet_ext.visualization.label_export import save_image

_FORMAT_BY_SUFFIX = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".bmp": "BMP", ".webp": "WEBP"}


def encode_copy(path: Path, frame_index: int | None, image: Image.Image) -> tuple[str, bytes]:
    """Return the suffix and the content of the copy. `image` is the decoded image or frame of `path`.

    A file that every annotation tool shows as the model sees it is copied unchanged. Anything else becomes a JPEG.
    """
    if frame_index is None and path.suffix.lower() in _FORMAT_BY_SUFFIX:
        with open_image(path) as decoder:
            is_plain = decoder.image.mode in ("RGB", "L") and decoder.get_transpose() is None
            if is_plain and decoder.image.format == _FORMAT_BY_SUFFIX[path.suffix.lower()]:
                return path.suffix, path.read_bytes()
    content = io.BytesIO()
    save_image(image, content)
    return ".jpg", content.getvalue()
