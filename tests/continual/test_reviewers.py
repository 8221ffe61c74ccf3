import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from PIL import Image, ImageDraw, ImageStat

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.continual import EllipseReviewer, PrototypeReviewer
from fsdet_ext.continual.reviewers.ellipse import compute_adaptive_threshold
from fsdet_ext.continual.tracking import Tracker
from fsdet_ext.data.scenes import make_scene
from fsdet_ext.structures.annotations import Box
from tests.plugins.devices import count_host_syncs, simulate_cuda

DARK_ELLIPSE = 20, 20, 80, 70
DARK_TRIANGLE = 110, 20, 170, 70
BRIGHT_ELLIPSE = 220, 20, 280, 70


def create_detections(*bboxes, labels=0):
    count = len(bboxes)
    return InstanceData(bboxes=np.array(bboxes, float), scores=np.full(count, 0.9), labels=np.full(count, labels))


@pytest.fixture
def shapes():
    image = Image.new("RGB", (300, 100), (150, 150, 150))
    draw = ImageDraw.Draw(image)
    draw.ellipse((20, 20, 79, 69), "black")
    draw.polygon([(110, 70), (170, 70), (140, 20)], "black")
    draw.ellipse(BRIGHT_ELLIPSE, "white")
    return image


def test_the_adaptive_threshold_equals_a_per_pixel_implementation():
    gray = np.random.default_rng(0).uniform(0, 255, (15, 15)).astype(np.float32)
    thresholds = compute_adaptive_threshold(gray, 3, edge_contrast=50, level_weight=0.25, level=100)
    covered_branches = set()
    for y, x in np.ndindex(7, 7):
        blocks = gray[y : y + 9, x : x + 9].reshape(3, 3, 3, 3).mean((1, 3))
        is_on_edge = np.abs(blocks - blocks[::-1, ::-1]).max() > 50
        covered_branches.add(is_on_edge)
        expected = (blocks[1, 1] if is_on_edge else blocks.mean()) + 0.25 * (100 - blocks.mean())
        assert thresholds[y + 4, x + 4] == pytest.approx(expected, abs=1e-3)
    assert len(covered_branches) == 2


def test_a_dark_ellipse_is_accepted_and_its_box_is_corrected(shapes):
    detections = create_detections((12, 14, 84, 80), DARK_TRIANGLE, BRIGHT_ELLIPSE, DARK_ELLIPSE)
    reviewed = EllipseReviewer().review(shapes, detections, None)
    assert np.sign(reviewed.scores).tolist() == [1, -1, 0, 0]  # the last is a duplicate of the first
    assert reviewed.bboxes[0] == pytest.approx(DARK_ELLIPSE, abs=2.5)


def test_the_ellipse_reviewer_draws_its_steps(shapes):
    panels = np.split(np.asarray(EllipseReviewer().draw(shapes, DARK_ELLIPSE))[18:, :-192], 3, 1)
    assert [panel[96, 96, 0] for panel in panels] == [0, 255, 0]
    assert panels[2].max() == 255


@pytest.mark.pretrained
def test_the_general_reviewer_requires_the_nearest_class_and_a_long_track():
    classes = ["star", "disc"]
    scenes = [make_scene(np.random.default_rng(seed), [name], (160, 120)) for seed, name in enumerate(classes * 4)]
    reviewer = PrototypeReviewer()
    reviewer.prepare([Sample(image, tuple(boxes), "") for image, boxes in scenes[1:]], classes, [0.3, 0.3])
    image, (star, *_) = scenes[0]
    detections = create_detections(*[star.xyxy] * 3, labels=[0, 0, 1])
    assert (reviewer.review(image, detections, None).scores > 0).tolist() == [True, True, False]
    assert (reviewer.review(image, detections, np.array([5, 1, 5])).scores > 0).tolist() == [True, False, False]


def test_the_general_reviewer_rejects_an_out_of_distribution_crop(monkeypatch):
    """With mean colors as features, blue resembles the example only in being less red than the mean crop."""

    def compute_mean_colors(regions):
        return torch.tensor([ImageStat.Stat(image.crop(tuple(bbox))).mean for image, bbox in regions])

    reviewer = PrototypeReviewer("test_convnext", None)
    monkeypatch.setattr(reviewer, "_embed_regions", compute_mean_colors)
    bbox = 0, 0, 10, 10
    image = Image.new("RGB", (200, 200), (250, 0, 0))
    image.paste((100, 100, 0), bbox)
    reviewer.prepare([Sample(image, (Box("spot", bbox),), "")], ["spot"], [0.3])
    assert reviewer.review(image, create_detections(bbox), None).scores == pytest.approx([0.9])
    assert reviewer.review(Image.new("RGB", (200, 200), (0, 0, 250)), create_detections(bbox), None).scores == [0]


def test_the_general_reviewer_syncs_with_the_host_once_per_frame(shapes):
    with simulate_cuda():
        reviewer = PrototypeReviewer("test_convnext", None, crop_size=32, precision="fp32")
        reviewer.prepare([Sample(shapes, (Box("a", DARK_ELLIPSE),), "")], ["a", "without examples"], [0.3, 0.3])
        with count_host_syncs() as syncs:
            reviewed = reviewer.review(shapes, create_detections(*[DARK_ELLIPSE] * 5), None)
    assert syncs.total == 1, syncs
    assert reviewed.scores == pytest.approx([0.9] * 5)


def test_the_tracker_counts_consecutive_frames(shapes):
    tracker = Tracker()
    both = DARK_ELLIPSE, BRIGHT_ELLIPSE
    assert tracker.track_detections(shapes, create_detections(DARK_ELLIPSE)) is None
    assert tracker.track_detections(shapes, create_detections(*both)).tolist() == [1, 0]
    assert tracker.track_detections(shapes, create_detections(*both, labels=[0, 1])).tolist() == [2, 0]
    assert tracker.track_detections(shapes.rotate(180), create_detections(DARK_ELLIPSE)) is None


def test_still_images_from_a_fixed_camera_are_not_a_video(shapes):
    tracker = Tracker()
    results = [tracker.track_detections(shapes, create_detections((x, 0, x + 15, 15))) for x in range(0, 240, 20)]
    assert results[-1] is None
