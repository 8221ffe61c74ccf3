"""Resizes an image to a whole number of the frozen encoder's patches."""

from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.grid import choose_grid_shape, limit_shape, validate_patch_count

LUMINANCE_SAMPLES = 4  # per patch and axis
_MAX_STRIDE = 32


def reduce_image(image: Image.Image, max_size: int) -> NDArray[np.uint8]:
    """Return `image` with an area of at most `max_size` squared."""
    height, width = limit_shape(torch.tensor(image.size[::-1]), max_size).tolist()
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR))


@TRANSFORMS.register_module()
class ResizeToPatchGrid(Resize):
    """Resizes the image and its boxes to about `patches` patches of `stride` pixels, at its aspect ratio.

    A run sets both arguments from `model.backbone`. With `luminance`, it adds that key for the feature adapter:
    the gray levels at LUMINANCE_SAMPLES points per patch and axis, which locate edges within a patch. With
    `pixel_size`, it adds `pixels` for the pixel branch: the RGB image, reduced to an area of at most that size squared.
    Without `cubic`, the interpolation is bilinear.
    """

    def __init__(
        self, patches: int = 864, stride: int = 14, luminance: bool = False, pixel_size: int = 0, cubic: bool = True
    ) -> None:
        super().__init__(scale_factor=1.0)
        if not 1 <= stride <= _MAX_STRIDE:
            raise FsdetError(f"ResizeToPatchGrid's `stride` must be from 1 to {_MAX_STRIDE}, not {stride}.")
        self.patches = validate_patch_count(patches)
        self.stride = stride
        self.luminance = luminance
        self.pixel_size = pixel_size
        self.resampling = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR

    def _resize_img(self, results: dict[str, Any]) -> None:
        bgr = results["img"]
        image = Image.fromarray(bgr if bgr.dtype == np.uint8 else bgr.round().clip(0, 255).astype(np.uint8))
        rows, columns = choose_grid_shape(torch.tensor(bgr.shape[:2]), self.patches).tolist()
        rgb = Image.merge("RGB", image.split()[::-1]) if self.luminance or self.pixel_size else image
        if self.pixel_size:
            results["pixels"] = reduce_image(rgb, self.pixel_size)
        if self.luminance:
            gray = rgb.convert("L")
            sample_counts = columns * LUMINANCE_SAMPLES, rows * LUMINANCE_SAMPLES
            results["luminance"] = np.asarray(gray.resize(sample_counts, Image.Resampling.BILINEAR))
        width, height = columns * self.stride, rows * self.stride
        results.update(
            img=np.array(image.resize((width, height), self.resampling)),
            img_shape=(height, width),
            scale=(width, height),
            scale_factor=(width / image.width, height / image.height),
        )
