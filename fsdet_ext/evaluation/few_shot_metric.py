"""The few-shot scores as an mmengine metric."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.structures import InstanceData

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.errors import validate_choice
from fsdet_ext.evaluation.boxes import copy_to_host
from fsdet_ext.evaluation.scores import score_detections

STYLES = ("voc07", "voc12", "coco")
_FINAL_KEY = "pred_instances"
_UNCALIBRATED_KEY = "uncalibrated_instances"


@METRICS.register_module()
class FewShotMetric(BaseMetric):
    """Scores a `BoxListDataset` against its box list, `ann_file`, so that no pipeline can alter the ground truth.

    `style` is "voc07" (11-point AP), "voc12" (all-point AP) or "coco". After an evaluation, `scores` holds the result
    of `score_detections`, with that of the uncalibrated detections under "without_calibration".
    """

    default_prefix = "fsdet"

    def __init__(self, ann_file: str, style: str = "voc07") -> None:
        super().__init__()
        self.ann_file = Path(ann_file)
        self.style = validate_choice("metric style", style, STYLES)
        self.scores: dict[str, Any] = {}

    def process(self, data_batch: object, data_samples: Sequence[Mapping[str, Any]]) -> None:
        keys = [key for key in (_FINAL_KEY, _UNCALIBRATED_KEY) if key in data_samples[0]]
        on_device = [
            InstanceData(**{field: sample[key][field] for field in ("bboxes", "scores", "labels")})
            for sample in data_samples
            for key in keys
        ]
        on_host = iter(copy_to_host(on_device))
        self.results += [(sample["img_id"], {key: next(on_host) for key in keys}) for sample in data_samples]

    def compute_metrics(self, results: list[tuple[int, dict[str, InstanceData]]]) -> dict[str, float]:
        ground_truth = BoxList.read(self.ann_file)
        results_by_id = dict(results)
        ordered = [results_by_id[image_id] for image_id in range(len(ground_truth.images))]
        scores = {
            key: score_detections(ground_truth, [result[key] for result in ordered], self.style) for key in ordered[0]
        }
        self.scores = scores[_FINAL_KEY] | {"without_calibration": scores.get(_UNCALIBRATED_KEY)}
        return {
            f"{group}_{key}": value
            for group in ("base", "novel", "overall")
            for key, value in self.scores[group].items()
            if value is not None
        }
