import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from PIL import Image, ImageDraw

from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.realtime import layers, soft_labels
from fsdet_ext.apis.detection.realtime.views import ViewDataset, ViewSettings
from fsdet_ext.datasets.resolution import choose_realtime_resolution
from fsdet_ext.structures.annotations import Box, ImageRecord

CLASSES = ["red", "lime"]


def draw_source(label, xyxy, size=(160, 100)):
    """The image is black but for the box, and its features are its colors."""
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle((*xyxy[:2], xyxy[2] - 1, xyxy[3] - 1), label)
    features = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    return soft_labels.build_soft_sample(Sample(image, (Box(label, xyxy),), label), CLASSES, (), lambda: features)


def build_dataset(augmentations, max_pastes):
    sources = [draw_source("red", (20, 10, 60, 34)), draw_source("lime", (100, 50, 130, 95))]
    return ViewDataset(sources, CLASSES, augmentations, 128, ViewSettings(128, 0.3, 0.15, 0.5, max_pastes, 0.75))


@pytest.mark.parametrize("seed", range(30))
def test_the_boxes_and_the_features_of_a_view_match_its_pixels(seed):
    np.random.seed(seed)
    max_pastes = 2 * (seed % 2)
    item = build_dataset(Augmentations(CLASSES, CLASSES), max_pastes)[0]
    sample = item["data_samples"]
    red, green = item["inputs"].flip(0)[:2].float() / 255
    for label, is_object in enumerate([red - green > 0.5, green - red > 0.5]):
        is_labeled = torch.zeros_like(is_object)
        for instances in (sample.gt_instances, sample.ignored_instances):
            for x1, y1, x2, y2 in instances.bboxes[instances.scores[:, label] > 0].round().int().tolist():
                is_labeled[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = True
                if instances is sample.gt_instances:
                    assert is_object[y1:y2, x1:x2].float().mean() > (0.3 if max_pastes else 0.85)
        assert (is_object & ~is_labeled).sum() <= 0.05 * is_object.sum() + 100  # slivers are background
        coverage = torch.nn.functional.avg_pool2d(is_object[None, 6:, 6:].float(), 4, 16)[
            0
        ]  # around each cell's center
        assert ((sample.teacher_features[label] - coverage).abs() < 0.9).all()


def test_only_the_listed_classes_are_mirrored():
    dataset = build_dataset(Augmentations(mirrored=["red"]), 2)
    rng = np.random.default_rng(0)
    signs = {
        (layer.source.sample.source, *np.sign(layer.matrix).flatten().tolist())
        for _ in range(30)
        for layer in dataset.draw_layers(rng)
    }
    assert signs == {("red", 1, 0, 0, 1), ("red", -1, 0, 0, 1), ("lime", 1, 0, 0, 1)}


def test_a_mostly_covered_box_is_ignored():
    source = draw_source("red", (20, 10, 60, 34))
    window = layers.Layer(source, np.array([0.0, 0, 100, 100]), np.eye(2), np.zeros(2))
    cover = layers.Layer(source, np.array([30.0, 0, 100, 100]), np.eye(2), np.array([-60.0, 0]))
    targets, ignored = layers.compose_labels([window, cover])
    assert not len(targets)
    assert ignored.bboxes.tolist() == [[20, 10, 60, 34]]
    assert ignored.scores.tolist() == [[1, 0]]


def test_detections_become_class_probabilities_beside_the_labels():
    sample = Sample(Image.new("RGB", (100, 100)), (Box("red", (0, 0, 20, 20)),), "a")
    detections = InstanceData(
        bboxes=torch.tensor([[50.0, 50, 80, 80], [50, 50, 80, 81], [1, 1, 20, 20], [0, 50, 20, 70]]),
        scores=torch.tensor([0.8, 0.2, 0.9, 0.1]),
        labels=torch.tensor([0, 1, 1, 0]),
    )
    source = soft_labels.build_soft_sample(soft_labels.add_detections(sample, detections, CLASSES, [0.4, 0.2]), CLASSES)
    assert source.bboxes.tolist() == [[0, 0, 20, 20], [50, 50, 80, 80]]
    np.testing.assert_allclose(source.scores, [[1, 0], [8 / 9, 1 / 2]], rtol=1e-5)


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected"),
    [(1000, 400, (192, 0)), (1000, 100, (340, 0)), (1000, 30, (640, 0)), (400, 8, (460, 0)), (4000, 48, (640, 1024))],
)
def test_the_input_size_follows_the_boxes(image_size, box_size, expected):
    record = ImageRecord("a.png", image_size, image_size, (Box("a", (0, 0, box_size, box_size)),))
    assert choose_realtime_resolution([record], None) == expected
