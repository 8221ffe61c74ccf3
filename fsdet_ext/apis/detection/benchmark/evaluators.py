"""The evaluator blocks of a few-shot config: `FewShotMetric`, and mmdet's metrics beside it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdet.evaluation import CocoMetric
from mmengine.config import ConfigDict

from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.coco import CocoId
from fsdet_ext.engine.components import is_subclass_block
from fsdet_ext.evaluation.few_shot_metric import FewShotMetric
from fsdet_ext.files import read_json, write_json

type EvaluatorConfig = ConfigDict | Sequence[ConfigDict]


@dataclass(frozen=True)
class SourceIds:
    """The ids of the COCO file that a test set came from, by image index and by label. Empty for other formats."""

    image_ids: Sequence[CocoId] = field(default_factory=list)
    category_ids: Sequence[CocoId] = field(default_factory=list)


def list_metrics(evaluator: EvaluatorConfig, dataset: str | None) -> list[ConfigDict]:
    """Return the evaluator's metrics. `metrics.json` needs a `FewShotMetric`, so one is appended if there is none."""
    metrics = copy.deepcopy([evaluator] if isinstance(evaluator, dict) else list(evaluator))
    if not any(is_subclass_block(metric, FewShotMetric, "mmdet") for metric in metrics):
        # A config that changes only the inherited block's `type` keeps its `style`.
        style = metrics[0].pop("style", None) or ("coco" if dataset == "coco" else "voc07")
        metrics.append(ConfigDict(type="FewShotMetric", style=style))
    return metrics


def assign_ground_truth(metrics: Sequence[ConfigDict], boxes: BoxFile) -> None:
    """Point the metrics that read an annotation file at `boxes`, which hold only the model's classes."""
    for metric in metrics:
        if is_subclass_block(metric, FewShotMetric, "mmdet"):
            metric.ann_file = str(boxes.path)
        elif is_subclass_block(metric, CocoMetric, "mmdet"):
            metric.ann_file = str(_write_coco_file(boxes))  # on every rank: the write is atomic


def finalize_results_files(metrics: Sequence[ConfigDict], source_ids: SourceIds) -> None:
    """Give each `CocoMetric`'s results file the ids of the source file, or else write the ground truth beside it."""
    for metric in metrics:
        if not (is_subclass_block(metric, CocoMetric, "mmdet") and metric.get("outfile_prefix")):
            continue
        if not source_ids.image_ids:
            write_json(Path(f"{metric.outfile_prefix}.gt.json"), read_json(Path(metric.ann_file)), indent=None)
            continue
        path = Path(f"{metric.outfile_prefix}.bbox.json")
        results = read_json(path)
        for result in results:
            result["image_id"] = source_ids.image_ids[result["image_id"]]
            result["category_id"] = source_ids.category_ids[result["category_id"] - 1]
        write_json(path, results, indent=None)


def _write_coco_file(boxes: BoxFile) -> Path:
    """Category ids ascend with the labels, as `CocoMetric` assumes. A difficult box is ignored, like a crowd."""
    path = boxes.path.with_suffix(".coco.json")
    if path.is_file():
        return path
    images = BoxList.read(boxes.path).images
    category_ids = {name: category_id for category_id, name in enumerate(boxes.classes, 1)}
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images):
        for box in image.boxes:
            x1, y1, x2, y2 = box.xyxy
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[box.label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": box.area or (x2 - x1) * (y2 - y1),
                "iscrowd": int(box.crowd or box.difficult),
            }
            annotations.append(annotation)
    content = {
        "info": {},
        "images": [
            {"id": image_id, "file_name": image.path, "width": image.width, "height": image.height}
            for image_id, image in enumerate(images)
        ],
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        "annotations": annotations,
    }
    write_json(path, content, indent=None)
    return path
