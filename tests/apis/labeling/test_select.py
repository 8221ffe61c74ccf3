import shutil
import tracemalloc
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

from fsdet_ext.apis.labeling import selection
from fsdet_ext.apis.labeling.ranking import rank_images, summarize_objects
from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.files import hash_file
from tools import labeling_experiments


def create_summary(position, confidence=0.5, label=0):
    descriptor = np.full((4, 8, 8), position, np.float32)
    return summarize_objects(descriptor, np.array([confidence]), np.array([label]), 2)


def test_uncertain_images_rank_before_certain_and_empty_ones():
    summaries = [create_summary(0, 0.0), create_summary(0, 0.99), create_summary(0, 0.5)]
    assert rank_images(summaries, 9, np.array([5, 5])) == [2, 1, 0]


def test_rare_classes_rank_first_until_they_are_no_longer_rare():
    summaries = [create_summary(0, label=label) for label in (0, 0, 0, 1, 1, 1, 1)]
    assert rank_images(summaries, 5, np.array([2.2, 1])) == [3, 4, 5, 0, 6]


def test_each_cluster_is_chosen_once_and_a_known_one_last():
    summaries = [create_summary(10 * cluster + 0.1 * index) for cluster in range(3) for index in range(5)]
    assert {index // 5 for index in rank_images(summaries, 3, np.ones(2))} == {0, 1, 2}
    assert {index // 5 for index in rank_images(summaries, 2, np.ones(2), [summaries[2].descriptor])} == {1, 2}


@pytest.fixture
def select(fsdet, patch_detector, create_patch_image, read):
    """Selects among `in`, whose image 3.png is the most uncertain. Returns the records, or the failed outcome."""
    Path("in").mkdir()
    for index, score in enumerate([0.98, 0.02, 0.8, 0.6]):
        create_patch_image(index, score).save(f"in/{index}.png")

    def run(*arguments, output="out", status=0):
        outcome = fsdet("select", "model", "in", "-o", output, *arguments, status=status)
        return outcome if status else read(f"{output}/selection.json")["images"]

    return run


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("label_format", ["yolo", "coco", "cvat"])
def test_a_selection_is_a_data_set_of_unchanged_copies(select, patch_detector, label_format):
    records = select("-n", 2, "--labels", label_format)
    assert [record["file"] for record in records] == ["images/3.png", "images/2.png"]
    assert patch_detector.image_count == 4
    assert Path("out/images/3.png").read_bytes() == Path("in/3.png").read_bytes()
    data = read_data(Path("out"))
    assert not data.errors and data.count_labels(data.training_splits) == (2, {"dent": 2})
    assert data.list_records(data.splits)[0].boxes[0].xyxy == (0, 0, 16, 16)
    assert "model-labelled" in " ".join(read_data(Path()).unused.values())


def test_duplicates_and_known_images_are_skipped_before_the_model_runs(select, patch_detector):
    Image.open("in/3.png").resize((256, 192)).save("in/3_large.jpg", quality=95)
    shutil.copy("in/3.png", "in/copy.png")
    patch_detector.training_hashes = [hash_file(Path("in/2.png"))]
    example = BytesIO()
    Image.open("in/1.png").save(example, "JPEG", quality=95)
    patch_detector.stored = SimpleNamespace(info={"run": {}}, examples=[SimpleNamespace(jpeg=example.getvalue())])
    assert [record["image"] for record in select("--exclude", "in/0.png")] == ["in/3.png"]
    assert patch_detector.image_count == 1
    assert "No image is left" in select("--exclude", "in", status=1).err and Path("out/images/3.png").exists()


def test_frames_and_rotated_photos_become_upright_jpegs_that_a_later_model_recognizes(
    select, patch_detector, create_patch_image
):
    with write_video(Path("in/clip.mp4"), 5) as write_frame:
        for index in range(6):
            write_frame(create_patch_image(10 + index, 0.55 if index == 4 else 1))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Path("in/val").mkdir()
    create_patch_image(20, 0.55).rotate(180).save("in/val/photo.jpg", exif=exif)
    Path("in/3.png").unlink()
    files = {record["file"]: record.get("frame") for record in select("-n", 2)}
    assert files == {"images/clip_000004.jpg": 4, "images/val_photo.jpg": None}
    for name in files:
        assert Image.open(f"out/{name}").getpixel((4, 4))[0] == pytest.approx(0.55 * 255, abs=10)
    patch_detector.training_hashes = [hash_file(Path("out", name)) for name in files]
    next_files = {record["file"] for record in select("-n", 99, output="next")}
    assert len(next_files) == 8 and next_files.isdisjoint(files)


def test_colliding_names_stay_distinct_and_an_unreadable_file_is_reported(select, create_patch_image):
    Path("in/a").mkdir()
    create_patch_image(10).save("in/a/b.png")
    create_patch_image(11).save("in/a_b.jpg")
    Path("in/corrupt.png").write_text("text")
    assert "1 of 7 files were skipped" in select(status=1).err
    assert len(list(Path("out/labels").iterdir())) == len(list(Path("out/images").iterdir())) == 6


def test_an_unedited_selection_is_replaced_also_inside_the_input(select):
    select("-n", 3, output="in/out")
    select("-n", 1, "--labels", "coco", output="in/out")
    assert sorted(path.name for path in read_files("in/out")) == ["3.png", "annotations.json", "selection.json"]


@pytest.mark.parametrize("name", ["labels/3.txt", "labels/new.txt", "export.json"])
def test_corrections_are_never_replaced(select, patch_detector, name):
    select("-n", 2)
    Path("out", name).write_text("1 0.5 0.5 0.1 0.1\n")
    expected = read_files("out")
    assert "may hold your corrections" in select("-n", 1, status=1).err
    assert read_files("out") == expected and patch_detector.image_count == 4


def test_a_label_that_is_corrected_during_the_run_is_kept(select, patch_detector):
    select("-n", 2)
    patch_detector.validate_image_size = lambda size: Path("out/labels/2.txt").write_text("")
    select("-n", 1, status=1)
    assert Path("out/images/2.png").exists() and not Path("out/labels/2.txt").read_text()


def test_a_label_studio_projects_images_and_another_data_set_are_kept(select):
    select("--labels", "label-studio")
    assert "Label Studio" in select(status=1).err
    shutil.copytree("in", "data/images")
    assert "not an unedited output" in select(output="data", status=1).err
    assert "-n must be a positive" in select("-n", 0, status=1).err


def test_memory_does_not_grow_with_the_input_and_the_best_image_survives(
    patch_detector, create_patch_image, monkeypatch
):
    monkeypatch.setattr(selection, "_MIN_RETAINED_COUNT", 5)
    paths = [Path(f"{index}.bmp") for index in range(60)]
    for index, path in enumerate(paths):
        create_patch_image(index, 0.5 if index == 7 else 0.95).save(path)
    peaks = []
    for count in (8, 20, 60):  # the first run also imports modules
        tracemalloc.start()
        assert selection.select_images(patch_detector, paths[:count], 2).candidates[0].path == paths[7]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 40 * 64 * 64  # the size of the further thumbnails


class PatchClassifier(Predictor):
    task = "classification"
    intensity = None
    batch_size = 2

    def __init__(self):
        self.classes = ["=1+1", "b,c"]

    def _predict_batch(self, images, score_threshold):
        pixels = [image.getpixel((4, 4)) for image in images]
        return [{"label": self.classes[green // 128], "score": red / 255} for red, green, _ in pixels]


def test_a_classifiers_selection_is_a_class_table(select, create_patch_image, monkeypatch):
    monkeypatch.setattr("fsdet_ext.cli.select.load_model", lambda args: PatchClassifier())
    create_patch_image(9, 0.7, label=1).save("in/-b.png")
    select("-n", 3)
    data = read_data(Path("out"))
    names = {name: [path.name for path in paths] for name, paths in data.group_by_class(data.splits).items()}
    assert names == {"=1+1": ["1.png", "3.png"], "b,c": ["-b.png"]}
    assert ",'=1+1" in Path("out/labels.csv").read_text()
    assert "model-labelled" in " ".join(read_data(Path()).unused.values())
    assert "--labels is for detectors" in select("--labels", "coco", status=1).err


def test_the_experiment_resumes_without_repeating_a_fit(patch_detector, write_shapes, monkeypatch, capsys):
    write_shapes(Path("data/train"), ["star"], 6, 0)
    write_shapes(Path("data/val"), ["star"], 2, 1)
    training_counts = []
    patch_detector.classes = ["star", "disc"]
    patch_detector.save = lambda path: path.parent.mkdir(parents=True) or path.touch()
    replacements = {
        "open_fit_config": lambda *arguments: nullcontext(),
        "fit_config": lambda cfg, data: training_counts.append(len(data.boxes["train"])),
        "build_predictor": lambda *arguments: patch_detector,
        "fsdet_ext": SimpleNamespace(load=lambda path: patch_detector),
        "evaluate_data": lambda model, data: ({"overall": {"AP": len(training_counts)}}, None),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(labeling_experiments, name, replacement)
    arguments = ["select", "data", "-o", "work", "--count", "3", "--seeds", "0"]
    labeling_experiments.main(arguments)
    assert training_counts == [2, 5, 5] and "| mean | 1.0 | 2.0 | 3.0 | 1.0 |" in capsys.readouterr().out
    next(Path("work").glob("*/select.json")).unlink()
    labeling_experiments.main(arguments)
    assert training_counts == [2, 5, 5, 5]
