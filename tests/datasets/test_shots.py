from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.datasets.shots import draw_image_shots, draw_shots, shuffle_records
from fsdet_ext.structures.annotations import Box, ImageRecord, count_boxes

labels = st.lists(
    st.tuples(st.sampled_from("abc"), st.sampled_from(["plain", "plain", "difficult", "crowd"])), max_size=5
)
image_lists = st.lists(labels, max_size=12).map(
    lambda label_lists: [
        ImageRecord(
            f"{index}.jpg",
            99,
            99,
            tuple(
                Box(name, (x, 0, x + 1, 1), kind == "difficult", kind == "crowd") for x, (name, kind) in enumerate(rows)
            ),
        )
        for index, rows in enumerate(label_lists)
    ]
)


def draw_boxes(images, shot, seed, classes="abc"):
    return {
        (image.path, box) for image in draw_shots(dict.fromkeys(classes, images), shot, seed) for box in image.boxes
    }


@given(image_lists, st.integers(1, 10), st.integers(0, 9))
def test_exactly_k_boxes_or_all_available_boxes(images, shot, seed):
    shots = draw_shots(dict.fromkeys("abc", images), shot, seed)
    assert count_boxes(shots, "abc") == {name: min(shot, total) for name, total in count_boxes(images, "abc").items()}
    assert len({image.path for image in shots}) == len(shots)
    all_boxes = {(image.path, box) for image in images for box in image.boxes if not box.crowd}
    selected = draw_boxes(images, shot, seed)
    assert selected <= all_boxes
    with_difficult = {box.label for _, box in selected if box.difficult}
    assert all(box.difficult for _, box in all_boxes - selected if box.label in with_difficult)


@given(image_lists, st.integers(1, 9), st.integers(0, 9))
def test_draws_are_nested_and_independent_of_order_and_other_classes(images, shot, seed):
    selected = draw_boxes(images, shot, seed)
    assert selected <= draw_boxes(images, shot + 1, seed)
    assert selected == draw_boxes(images[::-1], shot, seed)
    assert draw_boxes(images, shot, seed, "b") == {pair for pair in selected if pair[1].label == "b"}


def test_seeds_name_the_same_draws_in_every_release():
    images = [ImageRecord(f"any/{index}.jpg", 9, 9, (Box("a", (0, 0, 1, 1)),)) for index in range(50)]
    assert [draw_shots({"a": images}, 1, seed)[0].path for seed in range(3)] == [
        "any/48.jpg",
        "any/46.jpg",
        "any/31.jpg",
    ]


@given(image_lists, st.integers(1, 4), st.integers(0, 9))
def test_image_shots_are_the_first_k_images_of_each_class_with_all_their_boxes(images, shot, seed):
    expected = set()
    for name in "abc":
        positives = [image for image in images if count_boxes([image], name)[name]]
        expected.update(shuffle_records(positives, f"{seed}/{name}")[:shot])
    shots = draw_image_shots(dict.fromkeys("abc", images[::-1]), shot, seed)
    assert shots == sorted(expected, key=lambda image: image.path)
