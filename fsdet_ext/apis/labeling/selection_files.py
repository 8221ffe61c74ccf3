"""The directory that `fsdet select` writes: the images, their model-made labels and `selection.json`."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from fsdet_ext.apis.labeling.copies import encode_copy
from fsdet_ext.datasets.formats.tables import escape_formula
from fsdet_ext.datasets.media.images import walk_files
from fsdet_ext.datasets.media.inputs import read_frames
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import create_partial_directory, write_json
from fsdet_ext.outputs import OutputDirectory
from fsdet_ext.outputs.interrupts import defer_interrupt
from fsdet_ext.visualization.label_export import IMAGE_DIRECTORY, LABEL_FILE_NAMES, format_provenance, write_annotations

if TYPE_CHECKING:
    from fsdet_ext.apis.labeling.selection import Candidate
    from fsdet_ext.apis.predictor import Predictor

FORMAT = "fsdet_ext.selection"
VERSION = 1
RECORD_NAME = "selection.json"
CLASS_TABLE_NAME = "labels.csv"
_FRAME_INDEX_DIGITS = 6


def check_selection_output(output: OutputDirectory) -> None:
    """Raise unless every file that a new selection would replace, or mix with, is an unedited earlier selection.

    Any other file beside an earlier selection may be an annotation tool's export, which needs those images.
    """
    is_rerun = any(path.exists() for path in output.list_recorded())
    if is_rerun and (output.path / "tasks.json").exists():
        raise FsdetError(
            f"{output.path} holds Label Studio tasks, whose project reads its images from there. "
            "Choose another -o, or delete that directory."
        )
    directories = [output.path] if is_rerun else [output.path / IMAGE_DIRECTORY, output.path / "labels"]
    for directory in filter(Path.is_dir, directories):
        for path in walk_files(directory):
            if not output.is_replaceable(path):
                raise FsdetError(
                    f"{path} is not an unedited output of `fsdet select`, and may hold your corrections or images. "
                    f"Choose another -o, and pass `--exclude {output.path}` to skip the images that it holds."
                )
    output.claim([RECORD_NAME, CLASS_TABLE_NAME, *LABEL_FILE_NAMES])


def write_selection(
    output: OutputDirectory,
    model: Predictor[Any],
    candidates: Sequence[Candidate],
    names: Mapping[Path, str],
    label_format: str,
) -> None:
    """Replace the earlier selection, once the new one is complete. `names` maps each input file to a unique name."""
    with create_partial_directory(output.path) as directory:
        (directory / IMAGE_DIRECTORY).mkdir()
        copies = _copy_images(directory / IMAGE_DIRECTORY, model, candidates, names)
        results: list[Any] = [candidate.result for candidate in candidates]
        if model.task == "detection":
            with write_annotations(directory, label_format, model.classes, "select") as add_annotations:
                for (file_name, size), result in zip(copies, results, strict=True):
                    add_annotations(file_name, size, result)
        else:
            _write_class_table(directory, [file_name for file_name, _ in copies], results)
        records = [
            _build_record(candidate, file_name) for candidate, (file_name, _) in zip(candidates, copies, strict=True)
        ]
        write_json(directory / RECORD_NAME, {"format": FORMAT, "format_version": VERSION, "images": records})

        check_selection_output(output)  # a label may have been corrected while the model ran
        staged_paths = sorted(walk_files(directory), key=lambda path: path.name == RECORD_NAME)
        with defer_interrupt():
            output.remove(output.list_recorded())
            for path in staged_paths:
                output.move(path, output.path / path.relative_to(directory))


def _copy_images(
    directory: Path, model: Predictor[Any], candidates: Sequence[Candidate], names: Mapping[Path, str]
) -> list[tuple[str, tuple[int, int]]]:
    """Return each copy's file name and (width, height). The directory is flat, so that no name implies a split."""
    copies = {}
    used_stems = set()
    for path, frame_index, image in _read_images(model, candidates):
        stem = names[path].replace("/", "_").lstrip(".")
        if frame_index is not None:
            stem += f"_{frame_index:0{_FRAME_INDEX_DIGITS}}"
        while stem.casefold() in used_stems:
            stem += "_"
        used_stems.add(stem.casefold())
        suffix, content = encode_copy(path, frame_index, image)
        (directory / (stem + suffix)).write_bytes(content)
        copies[path, frame_index] = stem + suffix, image.size
    return [copies[candidate.path, candidate.frame_index] for candidate in candidates]


def _read_images(
    model: Predictor[Any], candidates: Sequence[Candidate]
) -> Iterator[tuple[Path, int | None, Image.Image]]:
    """Decode the candidates again, each file once."""
    indices_by_path = defaultdict(set)
    for candidate in candidates:
        indices_by_path[candidate.path].add(candidate.frame_index)
    for path, indices in indices_by_path.items():
        for index, image in read_frames(path, model.intensity, start=min(index or 0 for index in indices)):
            if index in indices:
                indices.remove(index)
                yield path, index, image
            if not indices:
                break
        if indices:
            raise FsdetError(f"{path} changed while `fsdet select` ran. Run the command again.")


def _write_class_table(directory: Path, file_names: Sequence[str], results: Sequence[Mapping[str, Any]]) -> None:
    with (directory / CLASS_TABLE_NAME).open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([[f"# {format_provenance('select')}"], ["filename", "label"]])
        for file_name, result in zip(file_names, results, strict=True):
            writer.writerow([f"{IMAGE_DIRECTORY}/{file_name}", escape_formula(result["label"])])


def _build_record(candidate: Candidate, file_name: str) -> dict[str, Any]:
    record: dict[str, Any] = {"file": f"{IMAGE_DIRECTORY}/{file_name}", "image": str(candidate.path)}
    if candidate.frame_index is not None:
        record["frame"] = candidate.frame_index
    record["uncertainty"] = round(candidate.summary.uncertainty, 3)
    return record | ({"detections": candidate.result} if isinstance(candidate.result, list) else dict(candidate.result))
