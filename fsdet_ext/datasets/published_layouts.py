"""The file layouts of the cross-domain benchmarks that publish fixed support sets. Every label file is COCO JSON.

CD-FSOD is from Fu et al. (2024), ODinW from Li et al. (2022, GLIP), and RF20-VL from Robicheaux et al. (2025).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import read_text

_CD_FSOD_SUPPORT = re.compile(r"(\d+)_shot\.json")
_ODINW_SUPPORT = re.compile(r"fewshot_train_shot(\d+)_seed(\d+)\.json")
_ODINW_LABELS = "annotations_without_background.json"
_ROBOFLOW_LABELS = "_annotations.coco.json"
_ROBOFLOW_README = "README.dataset.txt"
_RF20_VL_WORKSPACE = re.compile(r"universe\.roboflow\.com/(rf|roboflow)\d+-?vl-fsod/")
_RF20_VL_PROJECT = re.compile(r".+-fsod-[a-z]{4}(-\w+)?")  # such as wildfire-smoke-fsod-myxt
_RF20_VL_SHOT = 10
_RF20_VL_MAX_DETECTIONS = 500


class LabelSource(NamedTuple):
    label_file: Path
    image_directory: Path | None = None  # None if the images are beside the label file


@dataclass(frozen=True)
class PublishedLayout:
    name: str
    root: Path
    shot_unit: str  # what the benchmark's K counts: "images" or "boxes"
    supports: Mapping[tuple[int, int], LabelSource]  # by (shot, seed). A benchmark with one draw has seed 0
    training: LabelSource
    test: LabelSource
    max_detections: int = 100  # per class and image, in the benchmark's evaluation

    @property
    def has_full_training_split(self) -> bool:
        """False if the training split is itself the support set, in which not every object has a box."""
        return self.training not in self.supports.values()

    def get_support(self, shot: int, seed: int) -> LabelSource:
        if (shot, seed) not in self.supports:
            shots, seeds = (" ".join(map(str, sorted(set(values)))) for values in zip(*self.supports, strict=True))
            raise FsdetError(
                f"{self.root} has the {self.name} layout, and no published support file for {shot} shots and seed "
                f"{seed}. It has files for --shots {shots} and --support-seeds {seeds}."
            )
        return self.supports[shot, seed]


def find_published_layout(root: Path) -> PublishedLayout | None:
    return _find_cd_fsod(root) or _find_odinw(root) or _find_rf20_vl(root)


def _find_cd_fsod(root: Path) -> PublishedLayout | None:
    annotations = root / "annotations"
    supports = {
        (int(match[1]), 0): LabelSource(path, root / "train")
        for path in annotations.glob("*_shot.json")
        if (match := _CD_FSOD_SUPPORT.fullmatch(path.name))
    }
    if not supports:
        return None
    training, test = (LabelSource(annotations / f"{split}.json", root / split) for split in ("train", "test"))
    return PublishedLayout("CD-FSOD", root, "boxes", supports, training, test)


def _find_odinw(root: Path) -> PublishedLayout | None:
    """`pistols` has no split directories, and `PascalVOC` is tested on `valid`, as in GLIP's configs."""
    supports = {
        (int(match[1]), int(match[2])): LabelSource(path)
        for directory in (root, root / "train")
        for path in directory.glob("fewshot_train_*.json")
        if (match := _ODINW_SUPPORT.fullmatch(path.name))
    }
    if not supports:
        return None
    training = _choose_label_file(root, f"train/{_ODINW_LABELS}", f"train_{_ODINW_LABELS}")
    test = _choose_label_file(root, f"test/{_ODINW_LABELS}", f"test_{_ODINW_LABELS}", f"valid/{_ODINW_LABELS}")
    return PublishedLayout("ODinW", root, "images", supports, training, test)


def _find_rf20_vl(root: Path) -> PublishedLayout | None:
    """The layout is that of any Roboflow export, so only the workspace or the project's name identifies it."""
    training, test = (LabelSource(root / split / _ROBOFLOW_LABELS) for split in ("train", "test"))
    if not training.label_file.is_file():
        return None
    readme_path = root / _ROBOFLOW_README
    names_workspace = readme_path.is_file() and _RF20_VL_WORKSPACE.search(read_text(readme_path))
    if not names_workspace and not _RF20_VL_PROJECT.fullmatch(root.name):
        return None
    supports = {(_RF20_VL_SHOT, 0): training}
    return PublishedLayout("RF20-VL", root, "boxes", supports, training, test, _RF20_VL_MAX_DETECTIONS)


def _choose_label_file(root: Path, *names: str) -> LabelSource:
    """Return the first file that exists, or else the first, which the reader then reports as missing."""
    return LabelSource(root / next((name for name in names if (root / name).is_file()), names[0]))
