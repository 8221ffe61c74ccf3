"""`fit` and `add` for a classifier: the user's images become the support set of a frozen network."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from mmengine.runner import set_random_seed

from fsdet_ext.apis.classification.building import build_classifier, build_metadata, read_load_from
from fsdet_ext.apis.classification.cross_validation import cross_validate
from fsdet_ext.apis.classification.embedding import choose_batch_size, embed_files
from fsdet_ext.apis.classification.predictor import Classifier
from fsdet_ext.apis.classification.supports import (
    Support,
    find_known_supports,
    hash_pixels,
    read_supports,
    remove_duplicates,
)
from fsdet_ext.datasets.class_directories import list_paths, subsample_per_class
from fsdet_ext.datasets.media.intensity import fit_intensity_mapping
from fsdet_ext.datasets.transforms.loading import replace_image_loader
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.evaluation.rates import compute_wilson_interval
from fsdet_ext.files import hash_file
from fsdet_ext.models.classifiers.few_shot_classifier import compute_score_threshold
from fsdet_ext.models.cls_heads.base import FewShotHead
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.metadata import Estimate, RunRecord

log = logging.getLogger(__name__)


def fit(cfg: Config, data: UserData) -> StoredModel:
    """Return the config's model with the training images of `data` as its supports."""
    if cfg.train_cfg.max_iters:
        raise FsdetError("A classifier from `fit` needs train_cfg.max_iters=0. To train one, use an episodic config.")
    images_by_class = data.group_by_class(data.get_splits(testing=False))
    intensity = fit_intensity_mapping(list_paths(images_by_class))
    pixel_hashes = hash_pixels(list_paths(images_by_class), intensity)
    images_by_class = _limit_class_size(remove_duplicates(images_by_class, pixel_hashes), cfg.max_per_class)
    paths = list_paths(images_by_class)

    set_random_seed(**cfg.randomness)
    previous = read_load_from(cfg)
    model, model_cfg = build_classifier(cfg, previous, num_classes=0)
    if previous:
        cfg.model = model_cfg  # mmpretrain's `get_model` reads the normalization from the config
    pipeline_cfg = cfg.test_dataloader.dataset.pipeline
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        pipeline = Compose(replace_image_loader(pipeline_cfg))
    batch_size = cfg.get("inference_batch_size") or choose_batch_size(model.device)
    features = embed_files(model, pipeline, paths, intensity, batch_size)
    model.set_supports(features, list(map(len, images_by_class.values())))

    run = RunRecord(
        protocol={"base_classes": []},
        training={},
        sources=list(map(hash_file, paths)),
        support_pixel_hashes=[pixel_hashes[path] for path in paths],
    )
    metadata = build_metadata(model_cfg, pipeline_cfg, list(images_by_class), run)
    metadata["intensity"] = intensity.to_json() if intensity else None
    return _add_estimate(StoredModel(model.state_dict(), metadata), model.head)


@torch.no_grad()
def add(
    model: Classifier, data: UserData, cfg: Config
) -> tuple[StoredModel, dict[str, tuple[float | None, float | None, str]]]:
    """Return the model with the images of `data`, and (accuracy before, accuracy after, method) per old class.

    An image that the model already has is replaced, so its newest label wins.
    """
    images_by_class = data.group_by_class(data.get_splits(testing=False))
    pixel_hashes = hash_pixels(list_paths(images_by_class), model.intensity)
    images_by_class = remove_duplicates(images_by_class, pixel_hashes)
    old_supports = read_supports(model)
    replaced = find_known_supports(
        model, old_supports, {path: pixel_hashes[path] for path in list_paths(images_by_class)}
    )
    if replaced:
        log.info("%d images that the model already has are replaced, with their new labels", len(replaced))
    supports = [support for index, support in enumerate(old_supports) if index not in replaced]
    images_by_class = _limit_class_size(images_by_class, cfg.max_per_class)
    features = iter(model.embed_files(list_paths(images_by_class)))
    names_by_key = {normalize_class_name(name): name for name in model.classes}
    for name, paths in images_by_class.items():
        class_name = names_by_key.get(normalize_class_name(name), name)
        supports += [Support(class_name, next(features), pixel_hashes[path]) for path in paths]

    sources = model.stored.info["run"].get("sources", [])
    new_sources = set(map(hash_file, list_paths(images_by_class))).difference(sources)
    updated = _replace_supports(model, supports, [*sources, *sorted(new_sources)], cfg.max_per_class)
    updated = _add_estimate(updated, model.model.head)
    original = replace(model.stored, state=model.model.state_dict())  # on the model's device
    before = _add_estimate(original, model.model.head).info["run"]["estimate"]["per_class"]
    after = updated.info["run"]["estimate"]["per_class"]
    return updated, {name: (before[name], after.get(name), "by cross-validation") for name in model.classes}


def _limit_class_size[Item](items_by_class: dict[str, list[Item]], max_per_class: int) -> dict[str, list[Item]]:
    excess_count = sum(max(0, len(items) - max_per_class) for items in items_by_class.values())
    if excess_count:
        log.info("%d images left out: each class is subsampled evenly to max_per_class=%d", excess_count, max_per_class)
    return subsample_per_class(items_by_class, max_per_class)


def _replace_supports(
    model: Classifier, supports: list[Support], sources: list[str], max_per_class: int
) -> StoredModel:
    counts = Counter(support.class_name for support in supports)
    classes = [name for name in dict.fromkeys([*model.classes, *counts]) if counts[name]]
    emptied = [name for name in model.classes if not counts[name]]
    if emptied and len(classes) < 2:
        raise FsdetError(
            f"The new labels move every image of {format_list(emptied)} to {classes[0]}, "
            "and a classifier needs two classes. Add other images of that class too."
        )
    if emptied:
        log.warning("Removed the class %s: all of its images now have another label", format_list(emptied))
    supports_by_class: dict[str, list[Support]] = {name: [] for name in classes}
    for support in supports:
        supports_by_class[support.class_name].append(support)
    supports_by_class = _limit_class_size(supports_by_class, max_per_class)
    ordered = [support for members in supports_by_class.values() for support in members]
    state = model.stored.state | {
        "supports.features": torch.stack([support.feature for support in ordered]),
        "supports.labels": torch.repeat_interleave(torch.tensor(list(map(len, supports_by_class.values())))),
    }
    run = model.stored.info["run"].copy()
    run["sources"] = sources
    run["support_pixel_hashes"] = [support.pixel_hash for support in ordered]
    return StoredModel(state, {**model.stored.info, "classes": classes, "run": run})


def _add_estimate(model: StoredModel, head: FewShotHead[Any]) -> StoredModel:
    """Return the model with its score threshold, its class counts and its cross-validated accuracy."""
    classes = model.info["classes"]
    labels = model.state["supports.labels"].cpu()
    score_threshold = compute_score_threshold(len(classes))
    held_out_scores, is_tested = cross_validate(head, model.state["supports.features"], labels)
    scores, predicted = held_out_scores.max(1)
    is_correct = is_tested & (predicted == labels) & (scores >= score_threshold)
    counts = dict(zip(classes, labels.bincount().tolist(), strict=True))
    correct_counts = labels[is_correct].bincount(minlength=len(classes)).tolist()
    tested_count = int(is_tested.sum())
    estimate = Estimate(
        value=100 * sum(correct_counts) / tested_count if tested_count else None,
        interval=compute_wilson_interval(sum(correct_counts), tested_count),
        pictures=tested_count,
        per_class={
            name: 100 * correct_count / counts[name] if counts[name] > 1 else None
            for name, correct_count in zip(classes, correct_counts, strict=True)
        },
    )
    run = model.info["run"] | {"estimate": estimate, "counts": counts}
    return replace(model, info=model.info | {"run": run, "score_threshold": score_threshold})
