import zipfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.datasets.class_directories import list_paths, read_class_directories
from fsdet_ext.datasets.class_layouts import read_layout
from fsdet_ext.datasets.class_splits import ClassSplits
from fsdet_ext.datasets.episodes import EpisodeSampler
from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import EpisodeExperiment


@given(st.lists(st.integers(5, 12), min_size=3, max_size=8), st.integers(2, 3), st.integers(1, 3), st.integers(0, 99))
def test_episodes_keep_their_classes_and_repeat_no_image(sizes, way, shot, seed):
    sampler = EpisodeSampler({str(n): size for n, size in enumerate(sizes)}, way, shot, 2)
    episodes = sampler.draw(20, seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = np.concatenate([episodes.support, episodes.query], 2)
    assert all(len(set(episode.ravel())) == way * (shot + 2) for episode in images)
    assert (labels[images] == labels[images[:, :, :1]]).all()
    assert all(len(set(row)) == way for row in labels[images[:, :, 0]])
    assert (sampler.draw(7, seed).query == episodes.query[:7]).all()
    assert (sampler.draw(20, seed + 1).query != episodes.query).any()


def test_all_permutations_are_equally_likely():
    episodes = EpisodeSampler({"a": 3, "b": 3}, 2, 1, 2).draw(6000, 0)
    orders = Counter(map(tuple, np.concatenate([episodes.support, episodes.query], 2)[:, 0]))
    assert len(orders) == 12 and max(orders.values()) < 580 and min(orders.values()) > 420


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_splits(root, needs_base_classes=True, **settings):
    return ClassSplits(EpisodeExperiment(str(root), **settings), root / "cache", needs_base_classes)


def test_class_directories_merge_spellings_and_skip_stray_files(tmp_path):
    create_files(
        tmp_path, "Cat/1.JPG", "Cat/old/2.webp", "cat /3.png", "train/4.tiff", "loose.jpg", "__MACOSX/Cat/._1.JPG"
    )
    notes = Counter()
    images_by_class = read_class_directories(tmp_path, notes)["all"]
    assert {name: len(paths) for name, paths in images_by_class.items()} == {
        "Cat": 3,
        "train": 1,
    } and notes.total() == 2


def test_mini_imagenet_split_files(tmp_path):
    create_files(tmp_path, *(f"images/n{n}.jpg" for n in range(4)))
    (tmp_path / "train.csv").write_text("filename,label\nn0.jpg,a\nn1.jpg,a\n")
    (tmp_path / "val.csv").write_bytes(b'\xef\xbb\xbfLabel, Filename\r\n\r\n"b", C:\\x\\N2.JPG\r\n,\r\n')
    (tmp_path / "test.csv").write_text("filename,label\nn3.jpg,c\n")
    data = read_splits(tmp_path)
    assert [data.count_images(split) for split in (data.train, data.val, data.test)] == [{"a": 2}, {"b": 1}, {"c": 1}]
    (tmp_path / "test.csv").write_text("filename,label\nn9.jpg,c\n")
    with pytest.raises(FsdetError, match=r"test\.csv names the image 'n9\.jpg'"):
        read_splits(tmp_path)


def test_the_real_split_file(real_data, tmp_path):
    lines = (real_data / "shot-lists/mini-imagenet-test-head.csv").read_text()
    (tmp_path / "test.csv").write_text(lines)
    create_files(tmp_path, *(line.split(",")[0] for line in lines.split()[1:]))
    assert len(list_paths(read_layout(tmp_path, tmp_path).splits["test"])) == len(lines.split()) - 1


def test_cub_and_a_cross_domain_run(tmp_path):
    create_files(
        tmp_path,
        "cub/CUB_200_2011/image_class_labels.txt",
        *(f"cub/CUB_200_2011/images/{n:03}.B/a.jpg" for n in range(1, 201)),
    )
    data = read_splits(tmp_path / "cub")
    assert [len(split) for split in (data.train, data.val, data.test)] == [100, 50, 50] and data.novel[0] == "004.B"
    create_files(
        tmp_path, "mini/train/a/1.jpg", "mini/val/b/1.jpg", "mini/test/c/1.jpg", "rail/x/1.jpg", "rail/y/1.jpg"
    )
    data = read_splits(tmp_path / "mini", test_root=str(tmp_path / "cub"))
    assert (sorted(data.train), len(data.val), len(data.test)) == (["a", "b", "c"], 50, 50)
    data = read_splits(tmp_path / "mini", test_root=str(tmp_path / "rail"))
    assert (sorted(data.train), list(data.val), data.novel) == (["a", "c"], ["b"], ["x", "y"])
    with pytest.raises(FsdetError, match="training classes too"):
        read_splits(tmp_path / "mini", test_root=str(tmp_path / "mini"))


@pytest.mark.parametrize(
    ("files", "base", "novel"),
    [
        ([f"{c}/img_{n}.jpg" for c in range(1, 11) for n in range(10)], 7, ["rolled_pit", "crease", "waist_folding"]),
        (
            [f"{c}_{n}.bmp" for c in ("Cr", "In", "Pa", "PS", "RS", "Sc") for n in range(10)],
            4,
            ["rolled-in_scale", "scratches"],
        ),
    ],
)
def test_gc10_and_neu_cls_keep_test_images_from_training(tmp_path, files, base, novel):
    create_files(tmp_path, "lable/a.xml", *files)
    data = read_splits(tmp_path, protocol="generalized")
    assert (len(data.train), data.novel, len(data.test)) == (base, novel, base + len(novel))
    assert sorted(list_paths(data.train) + list_paths(data.test)) == sorted(tmp_path / name for name in files)
    assert len(read_splits(tmp_path, needs_base_classes=False).novel) == base + len(novel)


def test_neu_det_holds_out_training_images(real_data):
    data = read_splits(real_data / "neu-det", protocol="generalized", holdout=0.25)
    assert {path.parts[-3] for path in list_paths(data.test)} == {"train"} and len(list_paths(data.test)) == 120
    assert not set(list_paths(data.test)) & set(list_paths(data.train))


def test_omniglots_runs_pair_each_query_with_its_support(tmp_path):
    with zipfile.ZipFile(tmp_path / "images_background.zip", "w") as archive:
        archive.writestr("images_background/Greek/character01/1.png", "")
    for run in ("run01", "run02"):
        create_files(tmp_path, f"all_runs/{run}/class_labels.txt")
        pairs = f"{run}/test/item01.png {run}/training/class02.png\n{run}/test/item02.png {run}/training/class01.png\n"
        (tmp_path / f"all_runs/{run}/class_labels.txt").write_text(pairs)
    data = read_splits(tmp_path, way=2)
    episodes = data.draw_episodes()
    names = np.array([path.stem for path in list_paths(data.test)])
    assert list(data.train) == ["Greek/character01"] and len(episodes) == 2
    assert names[episodes.support[1, :, 0]].tolist() == ["class01", "class02"]
    assert names[episodes.query[1, :, 0]].tolist() == ["item02", "item01"]
    with pytest.raises(FsdetError, match="--way 2 --shot 1"):
        read_splits(tmp_path).draw_episodes()
