"""The validation gate, the choice of detections for review, and training on partial labels."""

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.continual import PartialAssigner
from fsdet_ext.continual.gate import ValidationGate, ValidationScore
from fsdet_ext.continual.loop import select_candidates
from fsdet_ext.structures.annotations import Box


def build_gate(box_counts):
    boxes = [Box(name, (10 * i, 0, 10 * i + 9, 9)) for name, count in box_counts.items() for i in range(count)]
    samples = [Sample(Image.new("RGB", (40, 40)), tuple(boxes), "")]
    return ValidationGate(samples, list(box_counts), [0.5] * len(box_counts), 1, 5, 5)


def build_score(f1=80, **class_ap50):
    return ValidationScore(class_ap50, f1)


def test_scores_that_fall_below_the_threshold_are_rejected():
    gate = build_gate({"a": 1})
    high, low = (
        gate.compute_score(
            [InstanceData(bboxes=np.array([[0, 0, 9, 9]]), scores=np.array([score]), labels=np.array([0]))]
        )
        for score in (0.9, 0.4)
    )
    assert high == build_score(100, a=100)
    assert low == build_score(0, a=100)
    assert "F1 is 0.0" in gate.find_regression(low, high, high)


def test_a_loss_in_one_class_is_rejected_although_the_mean_rises():
    first = build_score(common=60, rare=80)
    candidate = build_score(common=80, rare=63)
    assert "AP50 of rare is 63.0" in build_gate({"common": 200, "rare": 5}).find_regression(candidate, first, first)
    assert build_gate({"common": 200, "rare": 2}).find_regression(candidate, first, first) is None  # under one box


def test_small_losses_cannot_accumulate():
    gate = build_gate({"a": 50})
    first, second, third = (build_score(a=value) for value in (90, 89.2, 88.4))
    assert gate.find_regression(second, first, first) is None
    assert "first model" in gate.find_regression(third, first, second)
    assert "model in use" in gate.find_regression(first, third, build_score(a=95))


def test_a_rare_class_is_reviewed_in_a_crowded_image():
    scores = torch.tensor([*np.linspace(0.9, 0.8, 100), 0.5, 0.1])
    detections = InstanceData(
        bboxes=torch.tensor([[0.0, 0, 9, 9]] * 102), scores=scores, labels=torch.tensor([0] * 100 + [1, 1])
    )
    selected = select_candidates(detections, np.array([0.3, 0.3]), 30)
    assert selected.scores.tolist() == scores[[*range(29), 100]].tolist()


@pytest.mark.parametrize(("ignore_nested", "expected"), [(True, [1, -1, 0, -1]), (False, [1, 0, 0, -1])])
def test_a_missed_object_inside_a_pseudo_label_is_not_background(ignore_nested, expected):
    """The proposals are a person, a missed helmet inside it, a poor box of the person, and an unknown region."""
    priors = torch.tensor([[0.0, 0, 40, 100], [10, 0, 30, 15], [0, 0, 40, 40], [60, 0, 90, 30]])
    person = InstanceData(bboxes=priors[:1], labels=torch.tensor([0]))
    whole_image = InstanceData(bboxes=torch.tensor([[0.0, 0, 100, 100]]))
    init_default_scope("mmdet")
    assigner = PartialAssigner(ignore_nested, pos_iou_thr=0.5, neg_iou_thr=0.5)
    assert assigner.assign(InstanceData(priors=priors), person, whole_image).gt_inds.tolist() == expected
