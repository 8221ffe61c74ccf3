"""Episodic training: at every step, each class is known only from a few boxes of other images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdet_ext.models.prototype.prototypes import BoxEmbeddings

_SHOT_CHOICES = 1, 1, 2, 3, 5, 10, 10, 40
_PRESENCE_NOISE = 0.02
# Presence lies between -1 and 1, so these offsets decide the order.
_SKIPPED_PRIORITY = -10
_FIRST_PRIORITY = 100.0


class SupportBank:
    """The training boxes from which episodes are sampled.

    Args:
        image_ids: The identifier of each image that `boxes.image_indices` counts.
        image_counts: The number of training images with each class.
    """

    def __init__(self, boxes: BoxEmbeddings, image_ids: Sequence[str], image_counts: Tensor) -> None:
        self.boxes = boxes
        self.image_indices = {image_id: index for index, image_id in enumerate(image_ids)}
        self.image_counts = image_counts
        self.shot_choices = torch.tensor(_SHOT_CHOICES, device=image_counts.device)

    def sample_support(self, query_image_ids: Sequence[str]) -> BoxEmbeddings:
        """Return a random number of boxes per class. Like the benchmark's shots, they exhaust image after image.

        The query images are used only for a class that has no other image.
        """
        labels = self.boxes.labels
        device = labels.device
        image_count = len(self.image_indices)
        is_query_image = torch.zeros(image_count, dtype=torch.bool)
        is_query_image[[self.image_indices[key] for key in query_image_ids if key in self.image_indices]] = True
        is_query = is_query_image.to(device, non_blocking=True)[self.boxes.image_indices]
        other_box_counts = torch.zeros_like(self.image_counts).index_add_(0, labels, (~is_query).float())
        is_usable = ~is_query | (other_box_counts[labels] == 0)

        image_ranks = torch.randperm(image_count, device=device)[self.boxes.image_indices]
        order = ((labels * 2 + ~is_usable) * image_count + image_ranks).argsort(stable=True)
        sorted_labels = labels[order]
        ranks_in_class = torch.arange(len(order), device=device) - torch.searchsorted(sorted_labels, sorted_labels)
        shots = self.shot_choices[torch.randint(len(_SHOT_CHOICES), self.image_counts.shape, device=device)]
        return self.boxes[order[(ranks_in_class < shots[sorted_labels]) & is_usable[order]]]

    def sample_classes(self, presence: Tensor, gt_labels: Tensor, count: int) -> Tensor:
        """Return (images, count): a class in the image, then those with the highest `presence`, in it or not.

        `gt_labels` is (images, boxes). Rare classes are favored, or every object would get the most frequent label.
        """
        num_classes = len(self.image_counts)
        is_labeled = (gt_labels[..., None] == torch.arange(num_classes, device=gt_labels.device)).any(1)
        weights = is_labeled * self.image_counts.clamp(min=1).rsqrt()
        is_skipped = is_labeled & (torch.rand_like(weights) * weights.amax(1, keepdim=True) > weights)
        first_class = (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
        priority = presence + _PRESENCE_NOISE * torch.randn_like(presence) + _SKIPPED_PRIORITY * is_skipped
        priority.scatter_add_(1, first_class, _FIRST_PRIORITY * is_labeled.any(1, keepdim=True))
        return priority.topk(min(count, num_classes)).indices
