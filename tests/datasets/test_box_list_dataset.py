import torch
from mmengine.registry import init_default_scope

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.box_list_dataset import BoxListDataset
from fsdet_ext.datasets.samplers import SeededDataset
from fsdet_ext.files import write_json
from fsdet_ext.structures.annotations import Box, ImageRecord

PIPELINE = [dict(type=name) for name in ("LoadImage", "LoadAnnotations")]
PIPELINE += [dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")]


def build_dataset(scenes, tmp_path, *boxes):
    init_default_scope("mmdet")
    images = [ImageRecord("VOC2007/JPEGImages/test0000.jpg", 120, 90, boxes)]
    write_json(tmp_path / "boxes.json", BoxList(["z", "a"], ["a"], images).to_json())
    return BoxListDataset(str(tmp_path / "boxes.json"), str(scenes), pipeline=PIPELINE)


def test_labels_follow_the_list_and_the_seed_decides_the_flip(scenes, tmp_path):
    data = build_dataset(scenes, tmp_path, Box("a", (1.5, 2, 30, 40)), Box("z", (0, 0, 9, 9), crowd=True))
    draws = [[SeededDataset(data)[0, seed]["data_samples"].gt_instances for seed in range(8)] for _ in range(2)]
    first, second = ([tuple(instances.bboxes.tensor[0].tolist()) for instances in draw] for draw in draws)
    assert first == second and set(first) == {(1.5, 2, 30, 40), (90, 2, 118.5, 40)}
    assert draws[0][0].labels.tolist() == [1]


def test_a_batch_without_objects_has_a_finite_loss(scenes, tmp_path, stock_detector):
    detector = stock_detector("c4").train()
    sample = build_dataset(scenes, tmp_path)[0]
    data = detector.data_preprocessor({key: [value] for key, value in sample.items()}, True)
    assert torch.isfinite(detector.parse_losses(detector(**data, mode="loss"))[0])


def test_balanced_images_count_by_their_rarest_class(tmp_path):
    labels_by_image = ["a", "a", "a", "az", ""]
    images = [ImageRecord("p.jpg", 9, 9, tuple(Box(name, (0, 0, 9, 9)) for name in names)) for names in labels_by_image]
    write_json(tmp_path / "boxes.json", BoxList(["z", "a"], [], images).to_json())
    assert BoxListDataset(str(tmp_path / "boxes.json"), "", balanced=True).sampling_probabilities == [
        0.5,
        0.5,
        0.5,
        1,
        0.5,
    ]


def test_filter_cfg_drops_small_and_empty_images_and_ignores_small_boxes(tmp_path):
    boxes = Box("a", (0, 0, 3, 9)), Box("a", (0, 0, 9, 9))
    images = [ImageRecord("p.jpg", 40, 9, boxes), ImageRecord("p.jpg", 40, 40), ImageRecord("p.jpg", 40, 50, boxes)]
    write_json(tmp_path / "boxes.json", BoxList(["a"], [], images).to_json())
    filter_cfg = dict(filter_empty_gt=True, min_size=32, bbox_min_size=4)
    dataset = BoxListDataset(str(tmp_path / "boxes.json"), filter_cfg=filter_cfg)
    assert dataset.is_portrait == [True]
    assert [instance["ignore_flag"] for instance in dataset.get_data_info(0)["instances"]] == [1, 0]
