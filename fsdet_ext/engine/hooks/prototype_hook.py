"""Computes what the frozen detector learns without gradients: its projections, prototypes and support bank."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from mmdet.registry import HOOKS
from mmengine.config import ConfigDict
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image
from torch import Tensor

from fsdet_ext.datasets.examples import Example, limit_per_class
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.engine.checkpoints import unwrap_model
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.encoding import encode_images
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.prototypes import BoxEmbeddings, embed_boxes, pool_objects
from fsdet_ext.models.task_modules.inputs import list_dataset_examples
from fsdet_ext.structures import grid
from fsdet_ext.visualization.progress import track_progress

_SAMPLED_PATCH_COUNT = 30_000

ImageExamples = Sequence[Example]  # the boxes of one image


@HOOKS.register_module()
class PrototypeHook(Hook):
    """Before training, embeds up to `max_per_class` boxes per class and computes the prototypes that the model lacks.

    In fine-tuning those are the novel classes and `extra_classes`: the base classes that `load_from` lacks.
    """

    def __init__(self, max_per_class: int = 300, extra_classes: Sequence[str] = ()) -> None:
        self.max_per_class = max_per_class
        self.extra_classes = extra_classes

    @classmethod
    def configure(cls, hook_cfg: ConfigDict, stage: StageContext) -> ConfigDict:
        if stage.unseen_base_classes:
            hook_cfg.extra_classes = list(stage.unseen_base_classes)
        return hook_cfg

    def before_train(self, runner: Runner) -> None:
        detector = unwrap_model(runner)
        if not isinstance(detector, FrozenDetector):
            raise FsdetError("PrototypeHook needs a model of type='FrozenDetector'.")
        examples, metainfo = list_dataset_examples(runner.train_dataloader.dataset)
        image_labels = torch.tensor([label for _, label in {(example.path, example.label) for example in examples}])
        if metainfo.get("novel_classes"):  # the other classes keep the base stage's prototypes, in episodes too
            new_classes = {*metainfo["novel_classes"], *self.extra_classes}
            examples = [example for example in examples if metainfo["classes"][example.label] in new_classes]
        examples = limit_per_class(examples, self.max_per_class)
        if not examples:
            raise FsdetError("The training set has no box from which to compute prototypes.")
        images = [list(group) for _, group in groupby(examples, lambda example: example.path)]

        head = detector.heads[0]
        device = head.prototypes.means.device
        if not head.projections.is_fitted:
            head.projections.load_state_dict(run_on_rank_zero(lambda: _fit_projections(detector, images)))
        boxes = run_on_rank_zero(lambda: _embed_examples(detector, images).to("cpu")).to(device)
        head.prototypes.fit(boxes)
        image_counts = image_labels.bincount(minlength=head.num_classes).float().to(device)
        head.support_bank = SupportBank(boxes, [str(image[0].path) for image in images], image_counts)


@torch.no_grad()
def _fit_projections(detector: FrozenDetector, images: Sequence[ImageExamples]) -> dict[str, Tensor]:
    """Return the fitted state on the CPU, for every rank."""
    projections = detector.heads[0].projections
    patches_per_image = max(1, _SAMPLED_PATCH_COUNT // len(images))
    generator = torch.Generator().manual_seed(0)
    patches, box_features = [], []
    for features, boxes in _encode_examples(detector, images, "Encoding the images"):
        image_patches = projections.select_both_maps(features.flatten(0, 1))
        indices = torch.randperm(len(image_patches), generator=generator)[:patches_per_image]
        patches.append(image_patches[indices.to(features.device, non_blocking=True)])
        box_features.append(pool_objects(projections, features, boxes))
    labels = torch.tensor([example.label for image in images for example in image], device=patches[0].device)
    projections.fit(torch.cat(patches), torch.cat(box_features), labels)
    return {name: tensor.cpu() for name, tensor in projections.state_dict().items()}


@torch.no_grad()
def _embed_examples(detector: FrozenDetector, images: Sequence[ImageExamples]) -> BoxEmbeddings:
    embeddings, sizes = [], []
    for features, boxes in _encode_examples(detector, images, "Computing prototypes"):
        embeddings.append(embed_boxes(detector.heads[0].projections, features, boxes))
        sizes.append(grid.get_sizes(boxes).prod(1).sqrt())
    labels = torch.tensor([example.label for image in images for example in image])
    image_indices = torch.repeat_interleave(torch.tensor(list(map(len, images))))
    return BoxEmbeddings(torch.cat(embeddings), labels, image_indices, torch.cat(sizes), torch.ones(len(labels)))


def _encode_examples(
    detector: FrozenDetector, images: Sequence[ImageExamples], description: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each image's fp32 features, and its boxes on their grid."""

    def load_image(image: ImageExamples) -> Image.Image:
        return read_image(image[0].path, image[0].label_size)

    encoded = encode_images(detector, images, load_image)
    for image, (features, _) in track_progress(encoded, description, len(images)):
        assert image[0].label_size is not None
        shape = features.shape[:2]
        boxes = grid.to_grid(torch.tensor([example.box for example in image]).float(), image[0].label_size[::-1], shape)
        yield features.float(), grid.clip_boxes(boxes, shape).to(features.device, non_blocking=True)
