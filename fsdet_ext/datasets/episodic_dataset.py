"""Classification datasets: single images for embedding, and whole episodes for training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose, default_collate
from mmengine.registry import FUNCTIONS
from mmpretrain.registry import DATASETS, TRANSFORMS
from mmpretrain.structures import DataSample
from PIL import Image, ImageOps, ImageStat
from torch import Tensor
from torch.utils.data import Dataset

from fsdet_ext.datasets.episodes import EpisodeSampler
from fsdet_ext.datasets.transforms.loading import LoadImage, replace_image_loader
from fsdet_ext.errors import validate_choice
from fsdet_ext.files import digest_json, read_json, write_json


def write_image_list(images_by_class: Mapping[str, Sequence[Path]], cache_directory: Path) -> str:
    """Write the file that every rank's dataset reads, and return its path. It keeps class names out of config text."""
    entries = [[name, list(map(str, paths))] for name, paths in images_by_class.items()]
    path = cache_directory / "pools" / f"{digest_json(entries)}.json"
    if not path.is_file():
        write_json(path, entries, indent=None)
    return str(path)


def apply_pipeline(pipeline: Compose, results: dict[str, Any]) -> Tensor:
    """Return the model input as (3, height, width): BGR from 0 to 255. `results` is an input of `LoadImage`.

    `pipeline` may omit its first step, `LoadImage`, and its last, `PackInputs`.
    """
    if not any(isinstance(transform, LoadImage) for transform in pipeline.transforms):
        results = LoadImage().transform(results)
    results = pipeline(results)
    if "inputs" in results:
        return results["inputs"]
    return torch.from_numpy(np.ascontiguousarray(results["img"])).permute(2, 0, 1)


@DATASETS.register_module()
class ImageListDataset(Dataset[Any]):
    """The images that `write_image_list` has listed in `ann_file`, ordered by class."""

    def __init__(self, ann_file: str, pipeline: Sequence[dict[str, Any]]) -> None:
        entries = read_json(Path(ann_file))
        self.class_sizes = {name: len(paths) for name, paths in entries}
        self.paths = [path for _, paths in entries for path in paths]
        self.labels = np.repeat(np.arange(len(entries)), list(self.class_sizes.values()))
        self.pipeline = Compose(replace_image_loader(pipeline))
        self.metainfo = {"classes": list(self.class_sizes)}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return {"inputs": apply_pipeline(self.pipeline, {"img_path": self.paths[index]})}


@DATASETS.register_module()
class EpisodeDataset(ImageListDataset):
    """An item is a whole episode, supports first. It depends only on the seed that `SeededDataset` sets for it.

    With `image_count`, an item is that many images of any classes, for a non-episodic head.
    """

    # To the sampler, this is one item that differs each time.
    is_portrait = (False,)
    sampling_probabilities = (1.0,)

    def __init__(self, way: int, shot: int, queries: int, image_count: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.image_count = image_count
        self.episode_sampler = None if image_count else EpisodeSampler(self.class_sizes, way, shot, queries, "training")

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        if self.episode_sampler:
            episode = self.episode_sampler.draw(1, torch.initial_seed())
            image_indices = np.concatenate([episode.support.ravel(), episode.query.ravel()])
            support_count = episode.support.size
        else:
            image_indices = np.random.permutation(len(self))[: self.image_count]
            support_count = 0
        items = []
        for position, image_index in enumerate(image_indices.tolist()):
            # As metainfo, the labels stay on the host. The data preprocessor would copy one tensor per image.
            metainfo = {"class_index": int(self.labels[image_index]), "is_support": position < support_count}
            items.append(super().__getitem__(image_index) | {"data_samples": DataSample(metainfo=metainfo)})
        return items


@FUNCTIONS.register_module()
def collate_episode(items: Sequence[Sequence[dict[str, Any]]]) -> Any:
    (episode,) = items
    return default_collate(episode)


@TRANSFORMS.register_module()
class ToSquare(BaseTransform):
    """Resizes an image to `size` x `size`.

    Args:
        mode: "squash" changes the aspect ratio, "crop" keeps the center, and "pad" fills with the mean color.
        grayscale: Convert to gray first. The result still has three channels.
    """

    def __init__(self, size: int, mode: str = "squash", grayscale: bool = False) -> None:
        self.size = size
        self.mode = validate_choice("mode", mode, ("squash", "crop", "pad"))
        self.grayscale = grayscale

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        shape = self.size, self.size
        image = Image.fromarray(results["img"])  # BGR
        if self.grayscale:
            image = Image.merge("RGB", image.split()[::-1]).convert("L").convert("RGB")
        if self.mode == "pad":
            scale = self.size / max(image.size)
            resized = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
            image = ImageOps.pad(resized, shape, color=tuple(map(round, ImageStat.Stat(resized).mean)))
        else:
            image = ImageOps.fit(image, shape) if self.mode == "crop" else image.resize(shape)
        return results | {"img": np.array(image), "img_shape": shape}
