"""A box list as an mmdet data set."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine.dataset import BaseDataset

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.transforms.loading import replace_image_loader
from fsdet_ext.structures.annotations import ImageRecord


@DATASETS.register_module()
class BoxListDataset(BaseDataset):
    """The images and classes of a box list, such as a run's `shots.json`.

    Args:
        ann_file: The box list. A few-shot run sets it, and `lazy_init=True` needs none.
        image_root: The directory to which the list's image paths are relative.
        balanced: Sample an image in proportion to 1 / sqrt(the image count of its rarest class).
        **kwargs: As for `BaseDataset`. `filter_cfg` takes mmdet's `filter_empty_gt`, `min_size` and `bbox_min_size`.
    """

    def __init__(self, ann_file: str = "", image_root: str = "", balanced: bool = False, **kwargs: Any) -> None:
        self.image_root = Path(image_root)
        self.balanced = balanced
        self.is_portrait: list[bool] = []
        self.sampling_probabilities: list[float] = []
        kwargs["pipeline"] = replace_image_loader(kwargs.get("pipeline", ()))
        super().__init__(ann_file=ann_file, **kwargs)

    def full_init(self) -> None:
        """Derive the sampler's attributes after `filter_cfg` and `indices` have selected the images."""
        if self._fully_initialized:
            return
        super().full_init()
        infos = [self.get_data_info(index) for index in range(len(self))]
        self.is_portrait = [info["height"] > info["width"] for info in infos]
        self.sampling_probabilities = [self._probabilities_by_id[info["img_id"]] for info in infos]

    def load_data_list(self) -> list[dict[str, Any]]:
        boxes = BoxList.read(Path(self.ann_file))
        self._metainfo.update(classes=tuple(boxes.classes), novel_classes=tuple(boxes.novel_classes))
        self._probabilities_by_id = (
            compute_sampling_probabilities(boxes.images) if self.balanced else [1.0] * len(boxes.images)
        )
        labels = {name: label for label, name in enumerate(boxes.classes)}
        return [
            {
                "img_id": index,
                "img_path": str(self.image_root / image.path),
                "width": image.width,
                "height": image.height,
                "instances": [
                    {
                        "bbox": list(box.xyxy),
                        "bbox_label": labels[box.label],
                        "ignore_flag": int(box.crowd or (box.difficult and self.test_mode)),
                    }
                    for box in image.boxes
                ],
            }
            for index, image in enumerate(boxes.images)
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        if self.test_mode or not self.filter_cfg:
            return self.data_list
        min_box_size = self.filter_cfg.get("bbox_min_size") or 0
        for instance in (instance for info in self.data_list for instance in info["instances"]):
            x1, y1, x2, y2 = instance["bbox"]
            instance["ignore_flag"] |= min(x2 - x1, y2 - y1) < min_box_size
        return [
            info
            for info in self.data_list
            if min(info["width"], info["height"]) >= self.filter_cfg.get("min_size", 0)
            and (info["instances"] or not self.filter_cfg.get("filter_empty_gt"))
        ]

    def get_cat_ids(self, idx: int) -> list[int]:
        """Return an image's labels, for `ClassBalancedDataset`."""
        return [instance["bbox_label"] for instance in self.get_data_info(idx)["instances"]]


def compute_sampling_probabilities(images: Sequence[ImageRecord]) -> list[float]:
    """Return sqrt(the lowest image count of any class / the image count of the image's rarest class) per image."""
    labels_by_image = [{box.label for box in image.boxes if not box.crowd} for image in images]
    image_counts = Counter(label for labels in labels_by_image for label in labels)
    min_count = min(image_counts.values(), default=1)
    max_count = max(image_counts.values(), default=1)
    rarest_counts = [min((image_counts[label] for label in labels), default=max_count) for labels in labels_by_image]
    return [(min_count / count) ** 0.5 for count in rarest_counts]
