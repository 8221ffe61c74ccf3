"""A `VOCdevkit` directory: its image sets and the published shot lists."""

from functools import cache
from pathlib import Path, PureWindowsPath

from fsdet_ext.datasets.formats.voc import read_annotation
from fsdet_ext.datasets.media.images import find_images, read_image_size
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import read_lines
from fsdet_ext.structures.annotations import ImageRecord


class VocData:
    """Reads `root/VOC<year>/`. An image set is named `<year>/<set>`, such as `2007/trainval`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._get_paths_by_stem = cache(self._index_images)

    def get_set_file(self, name: str) -> Path:
        year, _, subset = name.removeprefix("VOC").partition("/")
        if not subset:
            raise FsdetError(f"A VOC image set is named <year>/<set>, such as 2007/trainval, not {name!r}.")
        return self.root / f"VOC{year}" / "ImageSets" / "Main" / f"{subset}.txt"

    def get_shot_file(self, class_name: str, shot: int, seed: int) -> Path:
        return self.root / "vocsplit" / (f"seed{seed}" if seed else "") / f"box_{shot}shot_{class_name}_train.txt"

    def read_set(self, name: str) -> list[ImageRecord]:
        list_path = self.get_set_file(name)
        release = list_path.parents[2].name
        return [self._read_image(release, stem, list_path) for stem in dict.fromkeys(read_lines(list_path))]

    def read_shots(self, list_path: Path) -> list[ImageRecord]:
        """A published list holds absolute paths of its authors' machines. Only the release and the stem are used."""
        images = []
        for path in map(PureWindowsPath, dict.fromkeys(read_lines(list_path))):
            default_release = "VOC2012" if "_" in path.stem else "VOC2007"
            release = next((name for name in path.parts if name in ("VOC2007", "VOC2012")), default_release)
            images.append(self._read_image(release, path.stem, list_path))
        return images

    def _index_images(self, release: str) -> dict[str, list[Path]]:
        paths_by_stem: dict[str, list[Path]] = {}
        for path in find_images(self.root / release / "JPEGImages"):
            paths_by_stem.setdefault(path.stem, []).append(path)
        return paths_by_stem

    def _read_image(self, release: str, stem: str, list_path: Path) -> ImageRecord:
        paths = self._get_paths_by_stem(release).get(stem, [])
        annotation_path = self.root / release / "Annotations" / f"{stem}.xml"
        if not paths or not annotation_path.is_file():
            missing_path = annotation_path if paths else self.root / release / "JPEGImages" / f"{stem}.jpg"
            raise FsdetError(
                f"{list_path} names {stem!r}, but {missing_path} is missing. "
                f"Correct the list, or run `fsdet download voc --data-root {self.root}`."
            )
        if len(paths) > 1:
            raise FsdetError(f"{annotation_path} could describe any of {format_list(paths)}. Keep one.")
        labels = read_annotation(annotation_path)
        width, height = labels.size if min(labels.size) > 0 else read_image_size(paths[0])
        return ImageRecord(paths[0].relative_to(self.root).as_posix(), width, height, labels.boxes)
