"""One experiment of `fsdet sweep --datasets`: `fit` on a support set, then the test."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.evaluation.records import detect_records, match_class_names
from fsdet_ext.apis.fitting import fit_config
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.domains import Domain, DomainExperiment
from fsdet_ext.datasets.path_names import TRAIN
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine import model_file, record
from fsdet_ext.evaluation.error_breakdown import compute_error_breakdown
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.files import write_json
from fsdet_ext.outputs import open_output_directory
from fsdet_ext.structures.annotations import ImageRecord

log = logging.getLogger(__name__)

_SHOTS_NAME = "shots.json"


def run_domain_experiment(cfg: Config, directory: Path) -> None:
    """Run a `fit` config with a `domain` block. Write its support set, its model and, last, its metrics."""
    experiment = DomainExperiment(**cfg.pop("domain"))
    domain = Domain(Path(experiment.root))
    split = domain.split_images(experiment)
    log.info("%d support, %d unlabeled and %d test images", len(split.support), len(split.unlabeled), len(split.test))
    if split.unlabeled:
        configured = cfg.own_data.get("unlabeled") or []
        configured_paths = [configured] if isinstance(configured, str) else configured
        cfg.own_data.unlabeled = [*configured_paths, *(image.path for image in split.unlabeled)]
    cfg.work_dir = str(directory)
    model_path = directory / model_file.FILE_NAME
    names = [_SHOTS_NAME, model_path.name, model_file.get_examples_path(model_path).name, record.FILE_NAME]
    with open_output_directory(directory, "train", names=names):
        labels = sorted({box.label for image in split.support for box in image.boxes})
        write_json(directory / _SHOTS_NAME, BoxList(labels, labels, split.support).to_json())
        start_time = time.perf_counter()
        stored = fit_config(cfg, UserData(domain.root, boxes={TRAIN: split.support}))
        fit_seconds = time.perf_counter() - start_time

        detector = Detector(stored, model_path, precision=cfg.precision, batch_size=cfg.get("inference_batch_size"))
        detector.save(model_path, examples=cfg.own_data.get("save_examples", True))
        max_detections = domain.layout.max_detections if domain.layout else None
        content = _evaluate_detector(detector, split.test, max_detections)
        content["estimate"] = stored.info["run"].get("estimate")
        content["fit_seconds"] = fit_seconds
        content["protocol"] = {
            "shot_source": split.shot_source,
            "shot_unit": experiment.shot_unit,
            "partial_labels": cfg.own_data.partial_labels,
            "support_images": len(split.support),
            "unlabeled_images": len(split.unlabeled),
            "test_set": split.test_set,
            "test_images": len(split.test),
            "metric": "coco",
            "max_detections": max_detections,
        }
        record.write_metrics(directory / record.FILE_NAME, content, stored, detector.precision)


def _evaluate_detector(detector: Detector, test: Sequence[ImageRecord], max_detections: int | None) -> dict[str, Any]:
    """As in `fsdet eval`, the boxes of classes that the model lacks are not scored."""
    images, unscored_classes = match_class_names(test, detector.classes)
    start_time = time.perf_counter()
    detections = detect_records(detector, images)
    prediction_seconds = time.perf_counter() - start_time
    scores = score_detections(BoxList(detector.classes, (), images), detections, "coco", max_detections)
    return {
        "overall": scores["overall"],
        "per_class": scores["per_class"],
        "unscored_classes": unscored_classes,
        "errors": compute_error_breakdown(images, detections, detector.classes, max_detections),
        "seconds_per_image": prediction_seconds / len(images),
    }
