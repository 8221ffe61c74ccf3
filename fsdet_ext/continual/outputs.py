"""A stream's results, all derived from its records: predictions, annotated videos, and accuracy over time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
from mmengine.structures import InstanceData
from PIL import ImageOps

from fsdet_ext.continual.directory import StreamDirectory, StreamState
from fsdet_ext.continual.live import to_public_record
from fsdet_ext.continual.source import GroundTruth
from fsdet_ext.datasets.media import video
from fsdet_ext.datasets.media.frame_source import Frame, FrameSource
from fsdet_ext.datasets.media.inputs import is_video
from fsdet_ext.engine.model_file import get_examples_path
from fsdet_ext.evaluation.boxes import compute_iou
from fsdet_ext.evaluation.matcher import FALSE_POSITIVE_NAMES, MatchStatus, match_detections
from fsdet_ext.files import write_json
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.draw import draw_record
from fsdet_ext.visualization.plots import create_accuracy_figure, save_figure
from fsdet_ext.visualization.predictions import write_predictions

FORMAT = "fsdet_ext.stream_metrics"
VERSION = 1
_METRICS_NAME = "metrics.json"
_PLOT_NAME = "accuracy.png"
_SLIDESHOW_FPS = 5.0
_SLIDESHOW_MAX_SIZE = 1280
_MATCH_IOU = 0.5


def list_output_files(has_ground_truth: bool, draws_videos: bool) -> tuple[list[str], list[str]]:
    """Return the names and the glob patterns of the files that `write_outputs` may write."""
    names = ["predictions.json", "predictions.csv", *([_METRICS_NAME, _PLOT_NAME] if has_ground_truth else [])]
    return names, [f"*{video.DRAWN_SUFFIX}"] if draws_videos else []


def write_outputs(
    directory: StreamDirectory,
    state: StreamState,
    source: FrameSource,
    classes: Sequence[str],
    ground_truth: GroundTruth | None,
    draws_videos: bool,
) -> list[str]:
    """Return the lines of a summary."""
    counts: Counter[str] = Counter()
    extra_columns = ["time"] if any("time" in record for record in directory.read_records()) else []
    with write_predictions(directory.path, True, extra_columns) as add_record:
        for record in directory.read_records():
            add_record(to_public_record(record))
            trusts = [row[4] for row in record.get("review", ())]
            counts.update(detected=len(record["detections"]), reviewed=len(trusts))
            counts.update(accepted=sum(trust > 0 for trust in trusts))
    if draws_videos:
        _draw_videos(directory, source, classes)
    outcome_counts = Counter(update["outcome"] for update in state.updates)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.items())
    lines = [
        f"{counts['detected']} objects in {state.frame_count} frames. The reviewer accepted {counts['accepted']} of "
        f"{counts['reviewed']} boxes. Updates: {outcomes or 'none'}."
    ]
    if ground_truth:
        lines += _write_metrics(directory, state, classes, ground_truth)
    examples_path = get_examples_path(directory.model_path)
    examples = f" Its labeled examples are in {examples_path.name}." if examples_path.exists() else ""
    return [*lines, f"The model is {directory.model_path} (version {state.version}).{examples}"]


def is_frame_correct(ground_truth: ImageRecord, record: dict[str, Any], classes: Sequence[str]) -> bool:
    """Whether every object is matched at an IoU of 0.5, with no false positive."""
    detections = InstanceData(
        bboxes=np.reshape([detection["box"] for detection in record["detections"]], (-1, 4)),
        scores=np.array([detection["score"] for detection in record["detections"]]),
        labels=np.array([classes.index(detection["label"]) for detection in record["detections"]], int),
    )
    matches = match_detections([ground_truth], [detections], classes, _MATCH_IOU)
    counts = Counter(matches.statuses.tolist())
    return counts[MatchStatus.TRUE_POSITIVE] == matches.count_gt() and counts.keys().isdisjoint(FALSE_POSITIVE_NAMES)


def _draw_videos(directory: StreamDirectory, source: FrameSource, classes: Sequence[str]) -> None:
    """Write one video for each input video, and a slideshow of the images."""

    def read_frames_with_records() -> Iterator[tuple[Frame, dict[str, Any]]]:
        records = (record for record in directory.read_records() if record["key"] in source.files)
        for key, group in groupby(records, lambda record: record["key"]):
            file_records = iter(group)
            first = next(file_records)
            frames = source.read_file(key, first.get("frame", 0), report_loss=False)
            yield from zip(frames, chain([first], file_records), strict=False)

    name_counts: Counter[str] = Counter()
    for path, pairs in groupby(read_frames_with_records(), lambda pair: is_video(pair[0].path) and pair[0].path):
        name = path.stem if path else "pictures"
        name_counts[name] += 1
        suffix = f"-{name_counts[name]}" if name_counts[name] > 1 else ""
        fps = video.Video(path).fps if path else _SLIDESHOW_FPS
        with video.write_video(directory.path / f"{name}{suffix}{video.DRAWN_SUFFIX}", fps) as add_frame:
            size = None
            for frame, record in pairs:
                drawing = draw_record(frame.image, record, classes)
                size = size or ImageOps.contain(drawing, (min(max(drawing.size), _SLIDESHOW_MAX_SIZE),) * 2).size
                add_frame(drawing if path else ImageOps.pad(drawing, size))


def _write_metrics(
    directory: StreamDirectory, state: StreamState, classes: Sequence[str], ground_truth: GroundTruth
) -> list[str]:
    is_correct: dict[int, bool] = {}
    review_counts = Counter[tuple[int, bool]]()  # by the sign of the trust, and whether the box is an object
    for index, record in enumerate(directory.read_records()):
        labels = ground_truth.get_record(record)
        if labels is None:
            continue
        is_correct[index] = is_frame_correct(labels, record, classes)
        for *box, trust, label in record.get("review", ()):
            gt_bboxes = np.reshape([gt.xyxy for gt in labels.boxes if gt.label == classes[int(label)]], (-1, 4))
            is_object = bool((compute_iou(np.array([box]), gt_bboxes) >= _MATCH_IOU).any())
            review_counts[int(np.sign(trust)), is_object] += 1
    if not is_correct:
        return []
    true_positives = review_counts[1, True]
    object_count = sum(review_counts[sign, True] for sign in (1, 0, -1))
    reviewer = {
        "boxes": review_counts.total(),
        "precision": true_positives / max(1, true_positives + review_counts[1, False]),
        "recall": true_positives / max(1, object_count),
        "objects_taken_for_background": review_counts[-1, True] / max(1, object_count),
    }
    frame_error = 1 - sum(is_correct.values()) / len(is_correct)
    metrics = {"labelled_frames": len(is_correct), "frame_error": frame_error, "reviewer": reviewer}
    write_json(directory.path / _METRICS_NAME, {"format": FORMAT, "format_version": VERSION, **metrics})
    update_frames = {
        outcome: [update["frame"] for update in state.updates if update["outcome"] == outcome]
        for outcome in ("taken", "refused")
    }
    plot_path = directory.path / _PLOT_NAME
    save_figure(create_accuracy_figure(is_correct, update_frames), plot_path)
    return [
        f"Frame error {frame_error:.3f} over {len(is_correct)} labeled frames: {plot_path}. The reviewer's precision "
        f"is {reviewer['precision']:.2f}, and its recall {reviewer['recall']:.2f}."
    ]
