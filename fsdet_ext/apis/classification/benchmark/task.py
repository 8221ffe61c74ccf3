"""The few-shot classification task: pre-training unless the cache has it, training, and the test on episodes."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import dist
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from mmengine.runner import Runner, set_random_seed
from torch.utils.data import DataLoader

import fsdet_ext.cls  # noqa: F401 (registers the components)
from fsdet_ext.apis.classification import building
from fsdet_ext.apis.classification.benchmark import stages
from fsdet_ext.datasets.class_directories import ImagesByClass, list_paths, subsample_per_class
from fsdet_ext.datasets.class_splits import ClassSplits
from fsdet_ext.datasets.episodes import EpisodeSampler
from fsdet_ext.datasets.media.images import check_images
from fsdet_ext.datasets.samplers import split_batch
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.components import get_parameter_defaults
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.model_file import StoredModel, digest_tensors
from fsdet_ext.engine.record import describe_training
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stages import digest_stage, resolve_device_settings
from fsdet_ext.engine.task import Evaluation, Stage
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.evaluation.episodes import embed_dataset, run_episodes, score_episodes
from fsdet_ext.files import digest_files, digest_json, get_cache_directory
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier
from fsdet_ext.protocols import EpisodeExperiment, normalize_class_name
from fsdet_ext.structures.metadata import RunRecord, TaskName

log = logging.getLogger(__name__)

_MAX_BASE_FEATURES_PER_CLASS = 100  # enough for the class statistics that a head takes
_PROTOCOL_SETTINGS = ("way", "shot", "protocol", "support_seed", "holdout")


class ClassificationTask:
    """Implements `engine.task.BenchmarkTask`."""

    name: TaskName = "classification"
    description = "a classifier"

    def normalize_config(self, cfg: Config) -> None:
        """A classification config names its data only in `few_shot`."""

    def read_experiment(self, cfg: Config) -> EpisodeExperiment:
        return stages.read_experiment(cfg)

    def check_data(self, cfg: Config) -> None:
        stages.read_splits(cfg)

    def plan_training(self, cfg: Config) -> ClassSplits:
        data = stages.read_splits(cfg)
        data.draw_episodes()
        splits = data.train, data.val, data.test
        log.info("%s: %d training, %d validation and %d test classes", data.source.name, *map(len, splits))
        for note, count in (data.source.notes | data.target.notes).items():
            log.info("%d %s", count, note)
        check_images([path for split in splits for path in list_paths(split)])
        for stage in stages.list_stage_settings(cfg).values():
            _check_stage(stage, data)
        return data

    def read_base_model(self, cfg: Config, plan: ClassSplits) -> StoredModel:
        model = self.read_test_model(cfg, str(cfg.load_from))
        _reject_class_leak(model, plan)
        return model

    def resolve_config(self, cfg: Config, plan: ClassSplits, base_model: StoredModel | None) -> Config:
        keeps_head = base_model is not None and not self.list_stages(cfg, plan)
        class_count = base_model.info["model"]["num_classes"] if base_model and keeps_head else len(plan.train)
        resolved = copy_config(cfg)
        resolved.model.num_classes = class_count
        if base_model:  # its normalization applies, whatever the config says
            resolved.model = building.resolve_model_config(cfg.model, class_count, base_model)
        return resolved

    def list_stages(self, cfg: Config, plan: ClassSplits) -> Sequence[str]:
        return list(stages.list_stage_settings(cfg))

    def build_stage(self, name: str, cfg: Config, plan: ClassSplits, previous: StoredModel | None) -> Stage:
        stage = stages.build_training_config(stages.list_stage_settings(cfg)[name], plan, previous)
        start = digest_json([previous and digest_tensors(previous.state), digest_files(list_paths(plan.train))])
        earlier_stages = previous.info["run"]["training"] if previous else {}
        run = _describe_run(cfg, plan, earlier_stages | {name: describe_training(stage)})
        metadata = building.build_metadata(stage.model, stage.test_dataloader.dataset.pipeline, [], run)
        metadata["start"] = digest_json([start, stage.randomness.seed])

        def prepare(model: FewShotClassifier) -> None:
            model.freeze_unused_parameters()
            model.set_precision(stage.precision, stage.get("accelerate", True))

        is_pretraining = name == stages.PRETRAINING_STAGE
        parent = get_cache_directory(cfg.cache_dir) / "base" if is_pretraining else cfg.shared_stages
        directory = None
        if parent:
            directory = Path(
                parent, digest_stage(stage, stage.precision, {"data": stage.train_dataloader.dataset}, [start])
            )
        initialize = partial(building.initialize_weights, previous=previous, model_cfg=stage.model)
        return Stage(stage, metadata, prepare, initialize, directory)

    def finalize_model(self, cfg: Config, plan: ClassSplits, model: StoredModel | None) -> StoredModel:
        """Give the model `shot` supports of each test class, so that it can predict."""
        experiment = stages.read_experiment(cfg)
        rng = np.random.default_rng(experiment.support_seed)
        supports = {
            name: [paths[index] for index in rng.permutation(len(paths))[: experiment.shot]]
            for name, paths in plan.test.items()
        }
        classifier, model_cfg = _build_classifier(cfg, model, plan.train)
        features = embed_dataset(classifier, _build_dataloader(cfg, supports), "Embedding the examples")
        classifier.set_supports(features, list(map(len, supports.values())))
        has_episodic_record = model is not None and "way" in model.info["run"]["protocol"]  # unlike one from `fit`
        run = model.info["run"] if model and has_episodic_record else _describe_run(cfg, plan, {})
        metadata = building.build_metadata(model_cfg, cfg.test_dataloader.dataset.pipeline, list(supports), run)
        return StoredModel(classifier.state_dict(), metadata)

    def read_test_model(self, cfg: Config, location: str) -> StoredModel:
        model = read_stored_model(Path(location).expanduser())
        if model.info["task"] != self.name:
            raise FsdetError(f"{location} is a model for {model.info['task']}, and the config is for a classifier.")
        return model

    def adopt_protocol(self, cfg: Config, model: StoredModel, options: Mapping[str, object]) -> None:
        """Test as the model was trained, unless `options` override that."""
        trained = model.info["run"]["protocol"]
        is_same_domain = "test_root" not in options and not cfg.few_shot.test_root
        keys = {"way", "shot", "support_seed"}
        if is_same_domain:
            keys |= {"protocol"} if "test_set" in options else {"protocol", "holdout"}
        cfg.few_shot.update({key: trained[key] for key in keys - options.keys() if key in trained})
        if is_same_domain and trained.get("named_classes") and "novel_classes" not in options:
            cfg.few_shot.novel_classes = trained["novel_classes"]

    def evaluate(self, cfg: Config, model: StoredModel, show_dir: Path | None) -> Evaluation:
        experiment = stages.read_experiment(cfg)
        data = run_on_rank_zero(partial(stages.read_splits, cfg))
        _reject_class_leak(model, data)
        _reject_image_leak(model, data, experiment)
        episodes = data.draw_episodes()
        # A checkpoint has no classes. Neither it nor a head of another type holds the base classes' statistics.
        has_base_statistics = model.info["classes"] and model.info["model"]["head"]["type"] == cfg.model.head.type
        classifier, _ = _build_classifier(cfg, model, {} if has_base_statistics else data.train)
        dataloader = _build_dataloader(cfg, data.test)
        dataset: Any = dataloader.dataset
        log.info("Testing on %d episodes of %d images", len(episodes), len(dataset))
        features = embed_dataset(classifier, dataloader, "Embedding the test images")
        predictions = run_episodes(classifier.head, features, episodes)

        def summarize_results() -> dict[str, Any]:
            base_classes = model.info["run"]["protocol"]["base_classes"]
            content = score_episodes(episodes, predictions, dataset.labels, list(data.test), data.novel)
            content["learned"] = classifier.get_learned_weights()
            content["protocol"] = {
                "dataset": data.source.name,
                "train_sets": [Path(experiment.data_root).resolve().name] if base_classes else [],
                "test_set": data.test_name,
                "test_pictures": len(features),
                "metric": "accuracy",
                "shot_source": "fixed runs" if data.target.fixed_way else "seeded draw",
                **{key: getattr(experiment, key) for key in _PROTOCOL_SETTINGS},
                "queries": episodes.query.shape[2],
                "episodes": len(episodes),
                "base_classes": base_classes,
                "novel_classes": data.novel,
            }
            if show_dir:
                from fsdet_ext.apis.classification.visualize import save_visualizations

                save_visualizations(show_dir, classifier, dataset, features, episodes, content)
            return content

        return Evaluation(run_on_rank_zero(summarize_results), str(classifier.precision))


def _check_stage(stage: Config, data: ClassSplits) -> None:
    """Raise now what the stage would raise after an earlier one has run for hours."""
    split_batch(stage.train_cfg.effective_batch, dist.get_world_size(), 1)
    dataset = stages.resolve_episode(stage)
    if not dataset.image_count:
        EpisodeSampler(data.count_images(data.train), dataset.way, dataset.shot, dataset.queries, "training")
    elif len(data.train) < 2:
        raise FsdetError("Training needs at least two classes that are not novel.")
    hook_parameters = [get_parameter_defaults(hook["type"], stage.default_scope) for hook in stage.custom_hooks]
    if data.val and any("episode" in parameters for parameters in hook_parameters):
        EpisodeSampler(data.count_images(data.val), **stages.get_validation_episode(stage, data), role="validation")


def _reject_class_leak(model: StoredModel, data: ClassSplits) -> None:
    trained_classes = set(map(normalize_class_name, model.info["run"]["protocol"]["base_classes"]))
    leaked = [name for name in data.novel if normalize_class_name(name) in trained_classes]
    if leaked:
        raise FsdetError(f"The model was trained on {format_list(leaked)}, so they cannot be its novel classes.")


def _reject_image_leak(model: StoredModel, data: ClassSplits, experiment: EpisodeExperiment) -> None:
    trained = model.info["run"]["protocol"]
    if experiment.protocol != "generalized" or not trained["base_classes"] or data.has_test_split:
        return
    if (experiment.protocol, experiment.holdout) != (trained.get("protocol"), trained.get("holdout")):
        raise FsdetError("The model was trained on these base images. Train it with the same --protocol and --holdout.")


def _describe_run(cfg: Config, data: ClassSplits, training: dict[str, Any]) -> RunRecord:
    experiment = stages.read_experiment(cfg)
    protocol = {
        "dataset": data.source.name,
        "base_classes": list(data.train),
        "novel_classes": data.novel,
        **{key: getattr(experiment, key) for key in _PROTOCOL_SETTINGS},
        "named_classes": bool(experiment.novel_classes),
    }
    return RunRecord(protocol=protocol, training=training)


def _build_classifier(
    cfg: Config, model: StoredModel | None, base: ImagesByClass
) -> tuple[FewShotClassifier, ConfigDict]:
    """Return the config's classifier with the weights of `model`, and its config. Its head is fitted to `base`."""
    set_random_seed(**cfg.randomness)  # so that every rank has the same random weights
    classifier, model_cfg = building.build_classifier(cfg, model, len(base))
    if classifier.head.uses_base_features and base:
        dataloader = _build_dataloader(cfg, subsample_per_class(base, _MAX_BASE_FEATURES_PER_CLASS))
        classifier.head.fit_base_features(embed_dataset(classifier, dataloader, "Embedding the base classes"))
    return classifier, model_cfg


def _build_dataloader(cfg: Config, images_by_class: ImagesByClass) -> DataLoader[Any]:
    resolved = copy_config(cfg)
    resolve_device_settings(resolved)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return Runner.build_dataloader(stages.build_dataloader_config(resolved, images_by_class))
