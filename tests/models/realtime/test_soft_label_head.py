import math

import pytest
import torch
from mmdet.models.losses import GIoULoss, QualityFocalLoss
from mmdet.models.task_modules import TaskAlignedAssigner
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from fsdet_ext.models.dense_heads.soft_label_head import SoftLabelHead
from fsdet_ext.models.task_modules.aligned_assignment import assign_points, find_points_inside
from fsdet_ext.structures import grid

POINTS = grid.get_patch_centers((8, 8), torch.device("cpu")) * 8


@pytest.mark.parametrize("seed", range(8))
def test_assignment_matches_mmdet(seed):
    """mmdet takes the top k before it drops the points outside a box, so it gets one box at a time and its points."""
    torch.manual_seed(seed)
    scores = torch.rand(64, 2)
    bboxes = torch.cat([POINTS - 4 - 20 * torch.rand(64, 2), POINTS + 4 + 20 * torch.rand(64, 2)], 1)
    gt_bboxes = torch.tensor([[1.0, 2, 30, 47], [34, 9, 63, 58]])
    is_inside = find_points_inside(POINTS, gt_bboxes[None])
    indices, qualities = assign_points(scores[None], bboxes[None], torch.eye(2)[None], gt_bboxes[None], is_inside, 5)
    for label, mask in enumerate(is_inside[0]):
        predicted = InstanceData(scores=scores[mask], bboxes=bboxes[mask], priors=POINTS[mask].tile(2))
        gt_instances = InstanceData(bboxes=gt_bboxes[label][None], labels=torch.tensor([label]))
        result = TaskAlignedAssigner(topk=5).assign(predicted, gt_instances, alpha=0.5, beta=4)
        metrics = result.assign_metrics * (result.gt_inds > 0)
        expected = metrics / metrics.max() * result.max_overlaps.max()
        torch.testing.assert_close(qualities[0, mask], expected, atol=1e-4, rtol=1e-4)
        assert (indices[0, mask][expected > 0] == label).all()
    assert (qualities > 0).sum() == 10


def test_a_shared_point_goes_to_the_box_of_the_higher_iou():
    gt_bboxes = torch.tensor([[[0.0, 0, 40, 40], [0, 0, 20, 20], [0, 0, 0, 0]]])
    gt_scores = torch.tensor([[[1.0], [1], [0]]])
    predicted = torch.tensor([[[0.0, 0, 20, 25], [0, 0, 40, 30]]])
    is_inside = torch.ones(1, 3, 2, dtype=torch.bool)
    indices, qualities = assign_points(torch.ones(1, 2, 1), predicted, gt_scores, gt_bboxes, is_inside, 2)
    assert indices.tolist() == [[1, 0]]
    assert qualities[0].tolist() == pytest.approx([0.8, 0.75])


def build_constant_head():
    """Every point predicts a 16-pixel box around itself, with scores of 0.5."""
    head = SoftLabelHead(num_classes=2, in_channels=1, box_size=16, train_cfg=dict(topk=1))
    torch.nn.init.zeros_(head.conv_cls.bias)
    return head, [torch.zeros(1, 1, 8, 8)]


def test_losses_match_mmdet_for_a_soft_label():
    head, maps = build_constant_head()
    gt_bboxes = torch.tensor([[12.0, 12, 28, 32]])  # the point (20, 20) predicts it at an IoU of 0.8
    sample = DetDataSample(gt_instances=InstanceData(bboxes=gt_bboxes, scores=torch.tensor([[0.25, 0.5]])))
    losses = head.loss(maps, [sample])
    targets = torch.zeros(64, 2)
    targets[18] = torch.tensor([0.2, 0.4])
    assert losses["loss_cls"].item() == pytest.approx(QualityFocalLoss(reduction="sum")(0 * targets, targets).item())
    giou_loss = GIoULoss()(torch.tensor([[12.0, 12, 28, 28]]), gt_bboxes).item()
    assert losses["loss_bbox"].item() == pytest.approx(2 * 0.4 * giou_loss, rel=1e-4)


def test_an_ignored_region_trains_only_the_other_classes_and_the_boxes_inside_it():
    head, maps = build_constant_head()
    background = InstanceData(bboxes=torch.tensor([[0.0, 0, 16, 8]]), scores=torch.zeros(1, 2))
    ignored = InstanceData(bboxes=torch.tensor([[0.0, 0, 64, 32]]), scores=torch.tensor([[1.0, 0]]))
    losses = head.loss(maps, [DetDataSample(gt_instances=background, ignored_instances=ignored)])
    assert losses["loss_cls"].item() == pytest.approx((128 - 32 + 2) * math.log(2) / 4)
    assert losses["loss_bbox"] == 0


def test_decoding_suppresses_per_class_and_averages_overlapping_boxes():
    head, _ = build_constant_head()
    scores = torch.tensor([[0.8, 0.3], [0.4, 0.001], [0.001, 0.001]])
    bboxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 15], [50, 50, 60, 60]])
    bboxes, scores, labels = head.decode(scores.logit(), bboxes)
    assert labels.tolist() == [0, 1]
    assert scores.tolist() == pytest.approx([0.8, 0.3])
    torch.testing.assert_close(bboxes, torch.tensor([[0.0, 0, 10, 11], [0, 0, 10, 10]]))
