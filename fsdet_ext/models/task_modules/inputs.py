"""Converts mmdet's data sets and input tensors for the code that computes prototypes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset
from mmengine.model import ImgDataPreprocessor
from PIL import Image
from torch import Tensor

from fsdet_ext.datasets.examples import Example


def list_dataset_examples(dataset: BaseDataset | dict[str, Any]) -> tuple[list[Example], dict[str, Any]]:
    """Return the labeled boxes and the metainfo of an mmdet data set or its config. Wrappers repeat no box."""
    source = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
    if hasattr(source, "dataset"):  # RepeatDataset, ClassBalancedDataset, MultiImageMixDataset
        return list_dataset_examples(source.dataset)
    examples: list[Example] = []
    if hasattr(source, "datasets"):  # ConcatDataset
        children = [list_dataset_examples(child) for child in source.datasets]
        for child_examples, _ in children:
            seen = set(examples)
            examples += [example for example in child_examples if example not in seen]
        return examples, children[0][1]  # `source.metainfo` is a list if the children's differ in any key
    for record in map(source.get_data_info, range(len(source))):
        size = (record["width"], record["height"]) if "width" in record else None
        examples += [
            Example(Path(record["img_path"]), instance["bbox_label"], tuple(instance["bbox"]), size)
            for instance in record.get("instances", ())
            if not instance.get("ignore_flag")
        ]
    return examples, source.metainfo


def convert_image_to_tensor(image: Image.Image) -> Tensor:
    """Return an RGB image as floats in [0, 255], (3, height, width)."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def normalize_images(images: Tensor, preprocessor: ImgDataPreprocessor) -> Tensor:
    """Convert RGB `images` in [0, 255] to the input of the detector that `preprocessor` belongs to."""
    inputs = images if preprocessor._channel_conversion else images.flip(-3)  # pipelines load BGR
    return (inputs - preprocessor.mean) / preprocessor.std if preprocessor._enable_normalize else inputs


def denormalize_images(inputs: Tensor, preprocessor: ImgDataPreprocessor) -> Tensor:
    """Invert `normalize_images`."""
    images = inputs * preprocessor.std + preprocessor.mean if preprocessor._enable_normalize else inputs
    return images if preprocessor._channel_conversion else images.flip(-3)


def scale_boxes(boxes: Tensor, x_scale: float, y_scale: float) -> Tensor:
    """Scale (boxes, 4) xyxy `boxes`. mmdet's version uploads the factors, which blocks on a GPU."""
    return torch.stack([boxes[:, 0::2] * float(x_scale), boxes[:, 1::2] * float(y_scale)], 2).flatten(1)
