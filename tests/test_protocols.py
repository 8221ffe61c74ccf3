import pytest

from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import CLASSES, Experiment, respell_classes


def build_experiment(dataset="voc", **settings):
    return Experiment(dataset, "data", ["train"], "test", **settings)


def test_nine_voc_classes_are_base_in_every_split():
    bases = [set(build_experiment(split=split).base) for split in (1, 2, 3)]
    assert [len(base) for base in bases] == [15, 15, 15] and len(set.intersection(*bases)) == 9
    assert build_experiment(split=2, protocol="generalized").classes[15:] == (
        "aeroplane",
        "bottle",
        "cow",
        "horse",
        "sofa",
    )


def test_coco_classes_match_the_real_file(real_data, read):
    names = {
        row["id"]: row["name"] for row in read(real_data / "coco/annotations/instances_val2017.json")["categories"]
    }
    assert CLASSES["coco"] == tuple(names.values()) and len(build_experiment("coco").base) == 60
    assert build_experiment("coco").novel == tuple(
        names[i] for i in [*range(1, 8), 9, *range(16, 22), 44, 62, 63, 64, 67, 72]
    )


def test_schedules():
    assert [build_experiment(shot=shot).finetune_iters for shot in (1, 4, 5, 50)] == [800, 2000, 2000, 4000]
    assert build_experiment("coco", shot=30, protocol="generalized").finetune_iters == 12000


def test_custom_classes():
    assert build_experiment(novel_classes="uav").classes == ("uav",)
    assert "cat" not in build_experiment(novel_classes=["Cat"]).base
    with pytest.raises(FsdetError, match=r"Duplicate names.*: cat"):
        build_experiment(base_classes=["cat"], novel_classes=["Cat"])


def test_class_names_match_across_case_and_between_voc_and_coco():
    assert respell_classes(["Cat", "couch", "tv", "zebra"], CLASSES["voc"]) == ["cat", "sofa", "tvmonitor", "zebra"]
    assert respell_classes(["sofa", "couch"], ["Couch", "sofa"]) == ["sofa", "Couch"]
