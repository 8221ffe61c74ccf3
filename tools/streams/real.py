"""`fit` on a few images per class, a stream of the remaining training images without labels, and a score on `val`."""

import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.datasets.shots import shuffle_records
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.files import read_json
from fsdet_ext.structures.annotations import ImageRecord

from . import compute_ap50, run_fsdet, run_stream

SETS = ("neu-det", "aquarium", "chess", "potholes", "safety", "signs", "tables", "thermal")
SHOTS = (2,)
VARIANTS = ("general",)
_HOLDOUT_FRACTION = 0.35
_TRUSTED_IMAGES_PER_CLASS = 5  # for the validation gate


def run_experiment(args: Namespace, name: str, shot: int, variant: str, seed: int) -> dict[str, float]:
    data = read_data(args.data / name if name == "neu-det" else args.data / "domains" / name)
    train = shuffle_records(data.list_records(["train"]), str(seed))
    test = data.list_records(["val"])
    shots = select_shots(train, shot)
    unlabeled = [record for record in train if record not in shots]
    trusted = select_shots(unlabeled, _TRUSTED_IMAGES_PER_CLASS)
    unlabeled = [record for record in unlabeled if record not in trusted]
    if args.holdout:
        stream_count = round(len(unlabeled) * (1 - _HOLDOUT_FRACTION))
        test = unlabeled[stream_count:]
        unlabeled = unlabeled[:stream_count]

    directory = args.work_dir / name / f"{shot}_{seed}{'_holdout' if args.holdout else ''}"
    first_model = directory / "fitted" / "model.safetensors"
    fit_options = (f"--cfg-options={option}" for option in args.fit_options)
    run_fsdet(first_model.parent, "fit", copy_images(directory / "shots", shots), "-o", first_model, *fit_options)
    inputs = copy_images(directory / "unlabeled", unlabeled, with_labels=False)
    trusted_directory = copy_images(directory / "trusted", trusted)
    last_model = run_stream(
        directory / variant,
        first_model,
        inputs,
        args.cfg_options,
        "--reviewer",
        variant,
        "--trusted",
        trusted_directory,
    )
    version = read_json(directory / variant / "state" / "state.json")["version"]
    if not version:  # the first model is still in use
        return {"version": 0, "gain": 0.0}
    test_directory = copy_images(directory / "test", test)
    before, after = (compute_ap50(model, test_directory) for model in (first_model, last_model))
    return {"version": version, "gain": after - before, "AP50_before": before, "AP50_after": after}


def select_shots(records: Sequence[ImageRecord], shot: int) -> list[ImageRecord]:
    """Return the first `shot` images of each class, with all of their boxes."""
    classes = sorted({box.label for record in records for box in record.boxes})
    by_class = ([record for record in records if any(box.label == name for box in record.boxes)] for name in classes)
    return list(dict.fromkeys(record for class_records in by_class for record in class_records[:shot]))


def copy_images(directory: Path, records: Sequence[ImageRecord], with_labels: bool = True) -> Path:
    """The new file names keep the order of `records`, and do not reveal their classes."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():
            partial_directory = directory.with_suffix(".partial")
            partial_directory.mkdir(exist_ok=True)
            for index, record in enumerate(records):
                path = partial_directory / f"{index}.jpg"
                shutil.copyfile(record.path, path)
                if with_labels:
                    write_annotation(path.with_suffix(".xml"), (record.width, record.height), record.boxes)
            partial_directory.rename(directory)
    return directory
