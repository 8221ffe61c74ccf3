"""The drawings of `--show-dir`."""

from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from fsdet_ext.datasets.media.images import DRAWN_SUFFIX, read_image
from fsdet_ext.structures.detections import format_detections
from fsdet_ext.visualization.draw import draw_detections, save_drawing


@HOOKS.register_module()
class ShowDetectionsHook(Hook):
    """Saves each test image of a `BoxListDataset` with its detections.

    mmdet's `DetVisualizationHook` cannot replace it. That hook writes below the work directory, overwrites images that
    have the same file name, decodes without `label_size`, and draws in Matplotlib's font, which has no CJK glyphs.
    """

    def __init__(self, out_dir: str, score_threshold: float) -> None:
        self.out_dir = Path(out_dir)
        self.score_threshold = score_threshold

    def after_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = ()) -> None:
        dataset = runner.test_dataloader.dataset
        classes = dataset.metainfo["classes"]
        for sample in outputs:
            path = Path(sample.img_path)
            image = read_image(path, sample.ori_shape[::-1])
            detections = format_detections(sample.pred_instances, classes, [self.score_threshold] * len(classes))
            drawing = draw_detections(image, detections, classes)
            # The name includes the directories, since two splits can hold the same file name.
            name = "_".join(path.relative_to(dataset.image_root).with_suffix("").parts)
            save_drawing(drawing, self.out_dir / (name + DRAWN_SUFFIX))
