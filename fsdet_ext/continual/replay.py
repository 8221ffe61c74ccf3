"""The replay buffer: a bounded set of pseudo-labeled frames on disk, with crops that a user can correct."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.fit.samples import BACKGROUND_LABEL
from fsdet_ext.datasets.media.images import crop_image, find_images
from fsdet_ext.files import atomic_write
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.annotations import Box, ImageRecord

log = logging.getLogger(__name__)

REVIEW_DIRECTORY = "review"
_TRUST_BY_STATUS = {"accepted": 1, "rejected": 0, "background": -1}
_CROP_NAME = re.compile(r"frame(\d{8})_box(\d+)")
_UNSAFE_CHARACTER = re.compile(r'[\\/:*?"<>|%\x00-\x1f]|^\.|\.$')
_CROP_SIZE = 256
# A class's pseudo-labels count from 0 to fully as the trust of its fourth-best frame runs through this range.
_MIN_SUPPORTING_FRAMES = 4
_SUPPORT_TRUST_RANGE = (0.2, 0.45)
_BACKGROUND_EVICTION_WEIGHT = 3  # background frames keep a third as many slots as a class
_PRIORITY_OFFSET = 0.01  # added to the trust, so that undecided frames are ordered by age


@dataclass(frozen=True)
class PseudoLabel:
    """A reviewed detection. `trust` is above 0 for an object, below 0 for background, and 0 if undecided."""

    box: tuple[float, ...]
    label: str
    trust: float

    @property
    def status(self) -> str:
        return next(status for status, sign in _TRUST_BY_STATUS.items() if sign == np.sign(self.trust))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(map(float, stored["box"])), str(stored["label"]), float(stored["trust"]))


@dataclass(frozen=True)
class ReplayFrame:
    """`reviewed` holds the reviewer's pseudo-labels, and `labels` the same after the user's corrections."""

    index: int  # in the whole stream
    size: tuple[int, int]
    reviewed: tuple[PseudoLabel, ...]
    labels: tuple[PseudoLabel, ...]
    is_trained: bool = False

    @property
    def is_corrected(self) -> bool:
        return self.labels != self.reviewed

    @property
    def best_label(self) -> PseudoLabel:
        return max(self.labels, key=lambda label: (label.trust > 0, abs(label.trust)))

    @property
    def is_pending(self) -> bool:
        return not self.is_trained and (self.best_label.trust != 0 or self.is_corrected)

    def to_json(self) -> dict[str, Any]:
        return {
            "number": self.index,
            "size": self.size,
            "reviewed": list(map(asdict, self.reviewed)),
            "marks": list(map(asdict, self.labels)),
            "taught": self.is_trained,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        reviewed = tuple(map(PseudoLabel.from_json, stored["reviewed"]))
        labels = tuple(map(PseudoLabel.from_json, stored["marks"]))
        width, height = map(int, stored["size"])
        return cls(int(stored["number"]), (width, height), reviewed, labels, bool(stored["taught"]))


class ReplayBuffer:
    """Keeps up to `capacity` frames. A frame's priority is its best trust, halved every `half_life` frames."""

    def __init__(
        self, directory: Path, classes: Sequence[str], frames: Sequence[ReplayFrame], capacity: int, half_life: int
    ) -> None:
        self.frame_directory = directory / "state" / "frames"
        self.review_directory = directory / REVIEW_DIRECTORY
        self.classes = classes
        self.capacity = capacity
        self.half_life = half_life
        self.frames = {frame.index: frame for frame in frames if self._get_path(frame.index).is_file()}
        self._directory_names = {name: _UNSAFE_CHARACTER.sub(_escape_character, name) for name in classes}
        self._unknown_directories: set[Path] = set()
        for status in _TRUST_BY_STATUS:
            for name in self._directory_names.values():
                (self.review_directory / status / name).mkdir(parents=True, exist_ok=True)

    def add_frame(self, index: int, image: Image.Image, reviewed: InstanceData) -> None:
        """`reviewed` is a reviewer's result."""
        rows = zip(reviewed.bboxes.tolist(), reviewed.labels.tolist(), reviewed.scores.tolist(), strict=True)
        labels = tuple(PseudoLabel(tuple(bbox), self.classes[label], trust) for bbox, label, trust in rows)
        with atomic_write(self._get_path(index)) as partial_path:
            image.save(partial_path, "JPEG", quality=95, subsampling=0)
        for box_index, label in enumerate(labels):
            thumbnail = crop_image(image, label.box)
            thumbnail.thumbnail((_CROP_SIZE, _CROP_SIZE))
            directory = self.review_directory / label.status / self._directory_names[label.label]
            directory.mkdir(parents=True, exist_ok=True)
            thumbnail.save(directory / f"frame{index:08}_box{box_index}.jpg", quality=90)
        self.frames[index] = ReplayFrame(index, image.size, labels, labels)

    def get_records(self) -> tuple[list[ImageRecord], list[ImageRecord]]:
        """Return the frames that no update has trained on yet, and the others, with their training targets."""
        support = {name: self._compute_class_support(name) for name in self.classes}

        def select_boxes(frame: ReplayFrame) -> Iterator[Box]:
            for label, reviewed in zip(frame.labels, frame.reviewed, strict=True):
                if label.trust < 0:
                    yield Box(BACKGROUND_LABEL, label.box)
                    continue
                trust = label.trust * (support[label.label] if label == reviewed else 1)
                if trust:
                    yield Box(label.label, label.box, weight=trust)

        new: list[ImageRecord] = []
        old: list[ImageRecord] = []
        for frame in self.frames.values():
            boxes = tuple(select_boxes(frame))
            if boxes:
                record = ImageRecord(str(self._get_path(frame.index)), *frame.size, boxes)
                (old if frame.is_trained else new).append(record)
        return new, old

    def refresh(self) -> None:
        """Apply the user's corrections, then evict the frames of lowest priority from the most frequent class."""
        crops = self._find_crops()
        for index, frame in self.frames.items():
            labels = tuple(
                self._apply_correction(label, crops.get((index, box_index), []))
                for box_index, label in enumerate(frame.reviewed)
            )
            if labels != frame.labels:
                self.frames[index] = replace(frame, labels=labels, is_trained=False)
        while len(self.frames) > self.capacity:
            del self.frames[self._choose_eviction()]

    def delete_unused_files(self, in_use: Collection[int]) -> None:
        """Delete the files of frames that are neither in the buffer nor `in_use`."""
        kept = {*self.frames, *in_use}
        stale_crops = [path for (index, _), paths in self._find_crops().items() if index not in kept for path in paths]
        stale_frames = set(self.frame_directory.glob("*")) - set(map(self._get_path, kept))
        for path in (*stale_crops, *stale_frames):
            path.unlink(missing_ok=True)

    def _get_path(self, index: int) -> Path:
        return self.frame_directory / f"{index:08}"  # without a suffix, so that no command reads it as an input

    def _compute_class_support(self, name: str) -> float:
        """A few false positives pass any reviewer, so a class is trusted only as far as several of its frames are."""
        best_trusts = [
            max((label.trust for label in frame.labels if label.label == name), default=0)
            for frame in self.frames.values()
        ]
        trust = sorted([*best_trusts, *[0] * _MIN_SUPPORTING_FRAMES])[-_MIN_SUPPORTING_FRAMES]
        return float(np.interp(trust, _SUPPORT_TRUST_RANGE, (0, 1)))

    def _choose_eviction(self) -> int:
        candidates = [frame for frame in self.frames.values() if not frame.is_corrected]
        if len(candidates) <= self.capacity // 4:  # or corrected frames would leave no room for new ones
            candidates = list(self.frames.values())
        classes = [frame.best_label.label if frame.best_label.trust > 0 else BACKGROUND_LABEL for frame in candidates]
        counts = Counter(classes)
        counts[BACKGROUND_LABEL] *= _BACKGROUND_EVICTION_WEIGHT
        most_frequent = max(counts, key=counts.__getitem__)
        candidates = [frame for frame, name in zip(candidates, classes, strict=True) if name == most_frequent]
        return min(candidates, key=self._compute_log_priority).index

    def _compute_log_priority(self, frame: ReplayFrame) -> float:
        return float(np.log2(abs(frame.best_label.trust) + _PRIORITY_OFFSET)) + frame.index / self.half_life

    def _find_crops(self) -> dict[tuple[int, int], list[Path]]:
        crops: dict[tuple[int, int], list[Path]] = {}
        for path in find_images(self.review_directory):
            if match := _CROP_NAME.match(path.name):
                crops.setdefault((int(match[1]), int(match[2])), []).append(path)
        return crops

    def _apply_correction(self, label: PseudoLabel, crop_paths: Sequence[Path]) -> PseudoLabel:
        """A deleted crop is rejected. Of a crop and its copy, the one that differs from the review counts."""
        class_names = {normalize_class_name(directory): name for name, directory in self._directory_names.items()}
        for path in crop_paths:
            status, directory, *_ = (*path.parent.relative_to(self.review_directory).parts, "", "")
            if status not in _TRUST_BY_STATUS or (directory and normalize_class_name(directory) not in class_names):
                if path.parent not in self._unknown_directories:
                    log.warning(
                        "%s is not the directory of a review status and class: its crops count as rejected", path.parent
                    )
                self._unknown_directories.add(path.parent)
                return replace(label, trust=0.0)
            name = class_names.get(normalize_class_name(directory), label.label)
            if (status, name) != (label.status, label.label):
                return PseudoLabel(label.box, name, float(_TRUST_BY_STATUS[status]))
        return label if crop_paths else replace(label, trust=min(label.trust, 0.0))


def _escape_character(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"
