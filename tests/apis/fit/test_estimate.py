import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.fit.estimate import SampleResults, split_folds
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.structures.annotations import Box

OBJECT = 0.0, 0, 5, 5
BACKGROUND = 6.0, 6, 9, 9


def make_sample(source, *labels):
    return Sample(Image.new("RGB", (9, 9)), tuple(Box(label, OBJECT) for label in labels), str(source))


def make_detections(bboxes, scores):
    return InstanceData(
        bboxes=torch.tensor(bboxes), scores=torch.tensor(scores), labels=torch.zeros(len(scores)).long()
    )


def make_results(detections):
    return SampleResults([make_sample(index, "a") for index in range(len(detections))], detections, ["a"])


@given(st.lists(st.sets(st.sampled_from("abc")), min_size=1, max_size=12))
def test_no_fold_holds_out_the_last_image_of_a_class(image_classes):
    folds = split_folds([make_sample(index, *names) for index, names in enumerate(image_classes)], "abc", 3)
    assert sum(map(len, folds)) == len(set().union(*folds))
    for fold in folds:
        remaining = [names for index, names in enumerate(image_classes) if str(index) not in fold]
        assert set().union(*remaining) == set().union(*image_classes)


def test_a_threshold_separates_true_from_false_positives():
    results = make_results([make_detections([OBJECT, BACKGROUND], [0.9, 0.6])] * 30)
    assert 0.6 < results.choose_thresholds(0.3, partial_labels=False)[0] < 0.9


def test_three_perfect_images_give_a_wide_interval():
    estimate = make_results([make_detections([OBJECT], [0.9])] * 3).compute_estimate()
    assert (estimate["value"], estimate["interval"]) == (pytest.approx(100), pytest.approx([50, 100]))


def test_partial_labels_lower_the_threshold():
    """Above 0.5 precision is 1 and recall 0.5; below 0.3 they are 0.4 and 1. F1: 0.67 and 0.57. F4: 0.52 and 0.92."""
    confident = make_detections([OBJECT], [0.9])
    uncertain = make_detections([BACKGROUND] * 3 + [OBJECT], [0.5, 0.5, 0.5, 0.3])
    results = make_results([confident, uncertain] * 15)
    assert results.choose_thresholds(0.4, partial_labels=True)[0] < 0.3
    assert results.choose_thresholds(0.4, partial_labels=False)[0] > 0.5
