"""Gaussian blur, the one augmentation of MCNN (Chen, Xue, Jia, Song and Mei) that mmdet lacks."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from fsdet_ext.compat.opencv import cv2


@TRANSFORMS.register_module()
class RandomBlur(BaseTransform):
    """With probability `prob`, applies a Gaussian blur with a standard deviation of up to `sigma` pixels."""

    def __init__(self, sigma: float = 1.5, prob: float = 0.5) -> None:
        self.sigma = sigma
        self.prob = prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if np.random.random() < self.prob:
            results["img"] = cv2.GaussianBlur(results["img"], (0, 0), self.sigma * np.random.uniform(0.1, 1))
        return results
