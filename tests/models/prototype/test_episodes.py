from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.models.dense_heads.prototype_proposal_head import compute_proposal_losses, select_proposals
from fsdet_ext.models.prototype import geometry
from fsdet_ext.models.prototype.augmentation import NO_CLASS, FeatureBatch, crop_around_objects, zoom_and_mirror
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.projections import Projections
from fsdet_ext.models.prototype.prototypes import BoxEmbeddings, ClassPrototypes
from fsdet_ext.models.roi_heads.prototype_refinement_head import compute_refinement_losses
from fsdet_ext.structures import grid


def make_embeddings(labels, image_indices, embeddings=None, sizes=None):
    count = len(labels)
    embeddings = torch.eye(count) if embeddings is None else embeddings
    return BoxEmbeddings(embeddings, *map(torch.tensor, (labels, image_indices, sizes or [9.0] * count, [1.0] * count)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=30), st.integers(0, 99))
def test_a_support_set_has_every_class_and_avoids_the_query_images(boxes, seed):
    torch.manual_seed(seed)
    bank = SupportBank(make_embeddings(*zip(*boxes, strict=True)), list("abcdef"), torch.ones(4))
    support = bank.sample_support(["a", "b", "not in the bank"])
    assert set(support.labels.tolist()) == {label for label, _ in boxes}
    assert support.embeddings.sum(0).max() == 1  # no box twice
    for label, image_index in zip(support.labels.tolist(), support.image_indices.tolist(), strict=True):
        assert image_index > 1 or all(index <= 1 for box_label, index in boxes if box_label == label)


def test_rare_classes_are_favored_and_the_likeliest_absent_class_is_the_negative():
    bank = SupportBank(None, [], torch.tensor([900.0, 100, 5, 5]))
    presence = torch.tensor([[0.9, 0.8, 0.1, 0.5]] * 4000)
    first, second = bank.sample_classes(presence, torch.tensor([[0, 0, 1]] * 4000), 2).T.tolist()
    assert set(first) == {0, 1} and first.count(1) == pytest.approx(3000, abs=120)
    assert Counter(second)[3] == pytest.approx(2000, abs=130) and 2 not in second
    assert bank.sample_classes(presence[:1], torch.tensor([[NO_CLASS]]), 9).tolist() == [[0, 1, 3, 2]]


@pytest.mark.parametrize("augment", [zoom_and_mirror, crop_around_objects])
@given(seed=st.integers(0, 999), rows=st.integers(14, 24), columns=st.integers(14, 24))
def test_boxes_follow_their_objects_through_augmentation(augment, seed, rows, columns):
    torch.manual_seed(seed)
    features = torch.zeros(rows, columns, 1 + geometry.CHANNELS)
    features[5:10, 3:11, 0] = 1
    gt_bboxes = torch.tensor([[[3.0, 5, 11, 10]], [[0, 0, 0, 0]]])
    gt_labels = torch.tensor([[4], [NO_CLASS]])
    batch = augment([features, torch.zeros(14, 14, 1 + geometry.CHANNELS)], gt_bboxes, gt_labels, 0.6)
    mask = batch.features[0, :, :, 0]
    is_kept = batch.gt_labels[0, 0] == 4
    if is_kept:
        box = batch.gt_bboxes[0, 0]
        centers = grid.get_patch_centers(mask.shape, "cpu")
        margins = torch.minimum(centers - box[:2], box[2:] - centers).amin(1)
        assert mask.flatten()[margins > 0.01].all() and not mask.flatten()[margins < -0.01].any()
    assert is_kept or mask.sum() < 20
    assert batch.select_boxes(torch.tensor([[4, 0], [4, 0]])).any(3).sum() == is_kept


def test_boxes_of_one_image_and_tiny_boxes_weigh_less():
    boxes = make_embeddings([0, 0, 0, 1, 1], [0, 0, 1, 1, 2], sizes=[9.0, 9, 20, 2, 8])
    means, shots = boxes.average_by_class(3)
    pair_weight = 2**-0.7
    total = 1 + 2 * pair_weight
    assert shots.tolist() == pytest.approx([total, 2, 0])
    assert means[0].tolist() == pytest.approx([pair_weight / total, pair_weight / total, 1 / total, 0, 0])
    assert means[1].tolist() == pytest.approx([0, 0, 0, 1 / 3, 2 / 3]) and not means[2].any()


def test_a_template_is_the_residual_of_ridge_regression_on_the_other_classes():
    prototypes = ClassPrototypes(Projections([3, 3]), 4)
    rows = torch.randn(4, sum(prototypes.widths))
    prototypes.fit(make_embeddings([0, 1, 2], [0, 1, 2], rows[:3]))
    assert not prototypes.get_templates().semantic[3].any()
    prototypes.fit(make_embeddings([0, 3], [0, 1], rows[[2, 3]]))  # the known class keeps its prototype
    assert torch.allclose(prototypes.means, rows) and torch.allclose(prototypes.base_mean, rows[:3].mean(0))
    target = rows[3, :6]
    others = rows[:3, :6]
    design = torch.cat([others.T, 0.5**0.5 * torch.eye(3)])
    coefficients = torch.linalg.lstsq(design, torch.cat([target, torch.zeros(3)])[:, None]).solution[:, 0]
    assert torch.allclose(prototypes.get_templates().semantic[3], target - coefficients @ others, atol=1e-4)


def test_templates_are_computed_once_per_state():
    prototypes = ClassPrototypes(Projections([3, 3]), 2)
    prototypes.set_rows(torch.randn_like(prototypes.means), torch.ones(2))
    templates = prototypes.get_templates()
    assert prototypes.get_templates() is templates
    prototypes.load_state_dict(prototypes.state_dict() | {"means": -prototypes.means})
    torch.testing.assert_close(prototypes.get_templates().semantic, -templates.semantic)
    assert prototypes.double().get_templates().semantic.dtype == torch.float64


def test_distinct_proposals_come_before_duplicates():
    bboxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 4.1], [5, 5, 7, 7]]).expand(1, 2, 3, 4)
    proposals = select_proposals(torch.tensor([[[3.0, 2, -5], [1, 2, 4]]]), bboxes, (8, 8), 2, torch.tensor([2]))
    assert torch.equal(proposals[0], bboxes[0, 0][torch.tensor([[0, 2], [2, 1]])])


def test_only_boxes_that_no_label_explains_may_be_unlabeled_objects():
    batch = FeatureBatch(None, torch.tensor([[[0.0, 0, 6, 6], [10, 0, 16, 6]]]), torch.tensor([[0, 1]]))
    # A part of the class's object, the other class's object, a small box on that one, and a box elsewhere.
    bboxes = torch.tensor([[1.0, 1, 2, 2], [10, 0, 16, 5], [11, 1, 12, 2], [20, 0, 26, 6]])[None, None]
    is_unlabeled = batch.find_unlabeled(bboxes, batch.select_boxes(torch.tensor([[0]])))
    assert is_unlabeled.flatten().tolist() == [False, False, True, True]


def test_an_ignored_score_gets_no_gradient():
    logits = torch.ones(1, 1, 4, requires_grad=True)
    bboxes = torch.tensor([0.0, 0, 1, 1]).expand(1, 1, 4, 4)
    no_gt_bboxes = torch.zeros(1, 1, 1, 4)
    is_ignored = torch.tensor([[[True, False, False, True]]])
    for losses in (
        compute_proposal_losses(logits, bboxes, no_gt_bboxes, (2, 2), is_ignored),
        compute_refinement_losses(logits, bboxes, bboxes, no_gt_bboxes, is_ignored),
    ):
        assert torch.equal(torch.autograd.grad(sum(losses.values()), logits)[0] > 0, ~is_ignored)
