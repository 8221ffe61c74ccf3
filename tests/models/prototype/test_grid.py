import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, generalized_box_iou, nms

from fsdet_ext.models.prototype import geometry
from fsdet_ext.structures import grid

SHAPE = (5, 7)
corners = st.floats(-3, 10, width=32)
boxes = st.lists(st.tuples(corners, corners, corners, corners), min_size=1, max_size=4).map(torch.tensor)


@given(boxes)
def test_clipped_boxes_are_inside_and_covered_exactly(raw):
    clipped = grid.clip_boxes(raw, SHAPE)
    assert (
        (clipped >= 0).all()
        and (clipped <= torch.tensor([7, 5, 7, 5])).all()
        and (grid.get_sizes(clipped) > 0.29).all()
    )
    assert torch.allclose(grid.compute_coverage(clipped, SHAPE).sum(1), grid.get_sizes(clipped).prod(1), atol=1e-4)


@given(boxes, boxes)
def test_overlaps_match_torchvision(first, second):
    first, second = grid.clip_boxes(first, SHAPE), grid.clip_boxes(second, SHAPE)
    iou, giou = grid.compute_overlaps(first[:, None], second)
    assert torch.allclose(iou, box_iou(first, second), atol=1e-5)
    assert torch.allclose(giou, generalized_box_iou(first, second), atol=1e-5)


@pytest.mark.parametrize("group_count", [1, 3, 150])  # 150 groups need several NMS calls and several layout rows
def test_the_nms_mask_matches_torchvision_in_each_group(group_count):
    top_left = 20 * torch.rand(group_count, 24, 2) - 5
    group_boxes = torch.cat([top_left, top_left + 1 + 10 * torch.rand(group_count, 24, 2)], 2)
    scores = torch.rand(group_count, 24)
    is_valid = scores > 0.2
    keep = grid.compute_nms_mask(group_boxes, scores, is_valid, 0.3)
    for group in range(group_count):
        expected = [index for index in nms(group_boxes[group], scores[group], 0.3).tolist() if is_valid[group, index]]
        assert keep[group].nonzero().flatten().tolist() == sorted(expected)
    assert 0 < keep.sum() < is_valid.sum()


def test_the_grid_keeps_the_aspect_ratio_at_a_bounded_cost():
    image_shapes = torch.tensor([(375, 500), (6000, 4000), (3, 3), (10, 9000)])
    grid_shapes = [grid.choose_grid_shape(shape, 864).tolist() for shape in image_shapes]
    assert grid_shapes == [[25, 34], [36, 24], [29, 29], [4, 216]]


def test_coverage_and_bins_by_hand():
    box = torch.tensor([0.5, 1.0, 2.0, 1.5])
    assert grid.compute_coverage(box, (2, 3)).tolist() == [0, 0, 0, 0.25, 0.5, 0]
    assert grid.get_patch_centers((2, 3), "cpu")[[1, 3]].tolist() == [[1.5, 0.5], [0.5, 1.5]]
    y_weights, x_weights = grid.compute_bin_weights(torch.tensor([-2.0, 0.5, 2.0, 1.5]), (2, 3), 2)
    assert x_weights.tolist() == [[0, 0, 0], [0.5, 0.5, 0]]  # the first bin lies outside
    assert y_weights.tolist() == [[0.75, 0.25], [0.25, 0.75]]  # half a patch high, so bilinear
    assert grid.to_grid(torch.tensor([10.0, 10, 100, 50]), (50, 100), (5, 20)).tolist() == [2, 1, 20, 5]


def test_geometry_finds_an_objects_edges_and_extent():
    features = torch.zeros(6, 8, 2)
    features[..., 0] = 1
    features[1:3, 2:7] = torch.tensor([0.0, 1.0])  # an object of 2 rows and 5 columns
    values = geometry.compute_geometry([features[None]] * 3, torch.float32)[
        0, 1, 2, :13
    ].tolist()  # at its top left patch
    assert values[:8] == pytest.approx([-3, 1, -3, 1, -1, -3, -1, 1], abs=1e-5)  # -1 is beyond the image
    assert values[8:10] == pytest.approx([2 / 3, 0.5 / 3], abs=1e-5)
    assert torch.tensor(values[10:12]).add(1).exp().square().tolist() == pytest.approx([2.1, 0.35], abs=1e-3)
    assert geometry.compute_geometry([torch.ones(1, 4, 4, 2)] * 3, torch.float32).isfinite().all()


def test_mirrored_geometry_equals_that_of_the_mirrored_maps():
    maps = list(torch.randn(3, 2, 5, 7, 4, generator=torch.Generator().manual_seed(0)))
    mirrored = geometry.transform_geometry(
        geometry.compute_geometry(maps, torch.float32).flip(2), 1, 1, torch.tensor([True, True])
    )
    assert torch.allclose(mirrored, geometry.compute_geometry([x.flip(2) for x in maps], torch.float32), atol=1e-3)
