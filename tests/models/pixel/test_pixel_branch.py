"""The pixel branch's geometry, fusion and training, with random weights."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torchvision.ops import box_iou, roi_align

from fsdet_ext.models.pixel import crops, fusion
from fsdet_ext.models.pixel.branch import PixelBranch
from fsdet_ext.models.pixel.fusion import Candidates
from fsdet_ext.models.pixel.sampling import sample_boxes
from fsdet_ext.models.task_modules.class_exclusion import (
    demote_excluded,
    find_overlapping_classes,
    read_exclusion_matrix,
)
from fsdet_ext.structures.annotations import Box

BOXES = st.tuples(*[st.floats(0, 0.45)] * 2, *[st.floats(0.55, 1)] * 2)
SIGNS = st.tuples(*[st.sampled_from([-1.0, 1.0])] * 2)


def test_a_crop_equals_roi_align_and_a_negative_sign_flips_it():
    maps = torch.rand(2, 30, 40, generator=torch.Generator().manual_seed(0))
    bboxes = torch.tensor([[0.3, 0.3, 0.6, 0.7], [0.4, 0.2, 0.5, 0.4]])
    with_context = torch.tensor([[0.21, 0.18, 0.69, 0.82], [0.37, 0.14, 0.53, 0.46]]) * torch.tensor([40, 30] * 2)
    expected = roi_align(maps[None], [with_context], 6, sampling_ratio=1, aligned=True)
    actual = crops.crop_maps(maps, bboxes, torch.tensor([[1, 1], [-1, 1]]), 6)
    torch.testing.assert_close(actual, torch.stack([expected[0], expected[1].flip(2)]), atol=1e-4, rtol=0)


def test_edges_match_a_worked_value():
    """The target's left edge is at the box's center, so in a mirrored crop its right edge is."""
    edges = crops.encode_edges(
        torch.tensor([[0.4, 0.2, 0.7, 0.5]]), torch.tensor([[0.2, 0.2, 0.6, 0.6]]), torch.tensor([-1, 1])
    )
    assert edges[0].tolist() == pytest.approx([-0.75, -0.5, 0, 0.25], abs=1e-6)


@given(BOXES, BOXES, SIGNS)
def test_decoding_inverts_encoding(target, bbox, signs):
    target, bbox, signs = (torch.tensor([values]) for values in (target, bbox, signs))
    decoded = crops.decode_edges(crops.encode_edges(target, bbox, signs), bbox, signs)
    torch.testing.assert_close(decoded, target, atol=1e-5, rtol=0)


@given(st.lists(BOXES, max_size=3), st.lists(BOXES, max_size=2), st.integers(0, 99))
def test_sampled_boxes_lie_in_the_image(gt_bboxes, proposals, seed):
    torch.manual_seed(seed)
    bboxes = sample_boxes(
        InstanceData(bboxes=torch.tensor(gt_bboxes).view(-1, 4), weights=torch.ones(len(gt_bboxes))),
        InstanceData(bboxes=torch.tensor(proposals).view(-1, 4), scores=torch.ones(len(proposals))),
        torch.tensor([0.2, 0.3]),
        16,
    )
    assert bboxes.shape == (16, 4) and bboxes.min() >= 0 and bboxes.max() <= 1
    assert (bboxes[:, 2:] > bboxes[:, :2]).all()


def test_fusion_matches_worked_values():
    """Two classes on one object become one candidate. The pixel branch then reverses their order."""
    bboxes = torch.tensor([[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.52]])
    detections = fusion.pad_detections(bboxes, torch.tensor([0.64, 0.36]), torch.tensor([0, 1]))
    prototype = fusion.select_candidates(*detections, num_classes=2)
    torch.testing.assert_close(prototype.scores, torch.tensor([[0.64, 0.36], [0, 0]]))
    pixel = Candidates(prototype.bboxes + 0.1, torch.tensor([[0.04, 0.81], [1, 1]]))
    bboxes, scores, labels = fusion.fuse_candidates(prototype, pixel, 0.5, 0.5)
    assert labels.tolist() == [0, 1] and scores.tolist() == pytest.approx([0.16, 0.54])
    torch.testing.assert_close(bboxes, torch.tensor([[0.15, 0.15, 0.55, 0.55]] * 2))


def test_every_object_of_a_crowded_image_is_a_candidate_even_with_low_scores():
    corners = torch.cartesian_prod(torch.arange(16.0), torch.arange(12.0)) / 16
    scores = torch.linspace(0.02, 0.05, 192)
    candidates = fusion.select_candidates(torch.cat([corners, corners + 0.05], 1), scores, scores.long(), 1)
    assert len(candidates.bboxes) == 192


def test_the_branch_learns_edges_and_classes_from_pixels():
    """The features are noise, and the two classes differ only in brightness."""
    torch.manual_seed(0)
    image = torch.full((64, 128, 3), 115, dtype=torch.uint8)
    image[16:48, 16:48] = 255
    image[16:48, 80:112] = 0
    gt_bboxes = torch.tensor([[16, 16, 48, 48], [80, 16, 112, 48]]) / torch.tensor([128, 64] * 2)
    branch = PixelBranch(8, 2, channels=16)
    features = torch.randn(4, 8, 8)
    branch.fit_projection(features.flatten(0, 1))
    data_sample = DetDataSample(
        metainfo=dict(is_partial=False, is_flippable=(True, True)),
        gt_instances=InstanceData(bboxes=gt_bboxes, labels=torch.tensor([0, 1]), weights=torch.ones(2)),
        proposals=InstanceData(bboxes=torch.zeros(0, 4), scores=torch.zeros(0)),
    )
    optimizer = torch.optim.Adam(branch.train().head.parameters(), 0.01)
    for _ in range(60):
        inputs = {"image": [image] * 2, "features": branch.project_features(torch.randn(4, 8, 8)).expand(2, -1, -1, -1)}
        sum(branch.loss(inputs, [data_sample] * 2).values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    displaced = gt_bboxes + torch.tensor([0.03, -0.06, 0.02, -0.05])
    refined = branch.eval().predict(image, features, displaced)
    assert refined.scores.argmax(1).tolist() == [0, 1]
    assert (box_iou(refined.bboxes, gt_bboxes).diag() > box_iou(displaced, gt_bboxes).diag() + 0.1).all()


def test_an_object_gets_one_class_unless_the_labels_overlap_or_the_groups_differ():
    labeled = [Box("a", (0, 0, 10, 10)), Box("c", (0, 0, 10, 9)), Box("b", (0, 0, 4, 4)), Box("b", (0, 0, 4, 4))]
    pairs = find_overlapping_classes([labeled, []])
    assert pairs == [["a", "c"]]
    metadata = {"classes": list("abcd"), "model": {"groups": [3, 1]}, "overlapping_classes": pairs}
    instances = InstanceData(
        bboxes=torch.tensor([[0.0, 0, 10, 10]] * 4 + [[20, 0, 30, 10]]),
        scores=torch.tensor([0.9, 0.8, 0.7, 0.6, 0.55]),
        labels=torch.tensor([0, 2, 1, 3, 1]),
    )
    result = demote_excluded(instances, torch.full((4,), 0.5), read_exclusion_matrix(metadata))
    assert result.labels.tolist() == [0, 2, 3, 1, 1]
    np.testing.assert_allclose(result.scores, [0.9, 0.8, 0.6, 0.55, 0.35], atol=1e-6)
    assert read_exclusion_matrix({"classes": ["a"], "model": {}}) is None
