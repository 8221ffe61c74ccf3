"""The continual task: a first training on a few labeled images, and the test before or after a stream."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from mmengine import dist
from mmengine.config import Config

from fsdet_ext.apis.detection.benchmark import checkpoints, record, stages, weights
from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile
from fsdet_ext.apis.detection.benchmark.testing import EvaluationPlan, run_test
from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.evaluation.records import match_class_names
from fsdet_ext.data.portals import write_portals
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.shots import shuffle_records
from fsdet_ext.datasets.user_data import UserData, read_data
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stages import has_validation
from fsdet_ext.engine.task import Evaluation, Stage
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import get_cache_directory
from fsdet_ext.protocols import ContinualExperiment, build_experiment
from fsdet_ext.structures.annotations import ImageRecord, count_boxes, filter_classes
from fsdet_ext.structures.metadata import RunRecord, TaskName

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ContinualPlan:
    boxes: BoxFile
    training_images: list[ImageRecord]
    held_back_images: list[ImageRecord]  # stored in the examples file, for `fsdet stream`
    protocol: dict[str, Any]


class ContinualTask:
    """Implements `engine.task.BenchmarkTask`. Without a `data_root`, the data is generated portals."""

    name: TaskName = "detection"
    description = "a continual detector"

    def normalize_config(self, cfg: Config) -> None:
        if has_validation(cfg):
            raise FsdetError("A continual config takes no val_cfg: `fsdet stream` validates its updates. Remove it.")

    def read_experiment(self, cfg: Config) -> ContinualExperiment:
        return build_experiment(ContinualExperiment, cfg.few_shot)

    def check_data(self, cfg: Config) -> None:
        self._read_data(cfg)

    def plan_training(self, cfg: Config) -> ContinualPlan:
        experiment = self.read_experiment(cfg)
        data = self._read_data(cfg)
        records = data.list_records(data.get_splits(testing=False))
        images = shuffle_records(records, str(experiment.support_seed))[: experiment.shot]
        classes = sorted({box.label for image in images for box in image.boxes if not box.crowd})
        if not classes:
            raise FsdetError(f"None of the {len(images)} sampled images has a box. Raise --shot.")
        training_count = max(1, round(len(images) * (1 - experiment.held_back)))
        log.info(
            "Training on %d images, and holding %d back for the stream", training_count, len(images) - training_count
        )
        protocol = {
            "dataset": data.root.name if experiment.data_root else "synthetic portals",
            "novel_classes": classes,
            "shot": len(images),
            "support_seed": experiment.support_seed,
            "held_back": experiment.held_back,
            "shot_counts": count_boxes(images, classes),
        }
        training_set = BoxList(classes, classes, filter_classes(images[:training_count], classes))
        boxes = BoxFile.write_to_cache(training_set, data.root, get_cache_directory(cfg.cache_dir))
        return ContinualPlan(boxes, images[:training_count], images[training_count:], protocol)

    def read_base_model(self, cfg: Config, plan: ContinualPlan) -> StoredModel:
        raise FsdetError("A continual config takes no load_from. `fsdet stream` trains an existing model.")

    def resolve_config(self, cfg: Config, plan: ContinualPlan, base_model: StoredModel | None) -> Config:
        return stages.build_inference_config(cfg, plan.boxes.classes)

    def list_stages(self, cfg: Config, plan: ContinualPlan) -> Sequence[str]:
        return ["first"]

    def build_stage(self, name: str, cfg: Config, plan: ContinualPlan, previous: StoredModel | None) -> Stage:
        stage = stages.build_training_config(copy_config(cfg), plan.boxes)
        run = RunRecord(protocol=plan.protocol, training={name: record.describe_stage(stage)})
        metadata = stages.build_metadata(stage, plan.boxes.classes, plan.boxes.path.stem, run)
        metadata["reviewer"] = cfg.reviewer
        return Stage(stage, metadata, partial(weights.prepare_stage, stage=stage), weights.initialize_detector)

    def finalize_model(self, cfg: Config, plan: ContinualPlan, model: StoredModel | None) -> StoredModel:
        assert model is not None
        if not dist.is_main_process():
            return model
        if not cfg.few_shot.data_root:
            directory = self._generate_portals(cfg)
            arguments = Path(cfg.work_dir, "model.safetensors"), directory / "video.mp4", directory / "frames"
            log.info("To continue training: fsdet stream %s %s --labels %s -o stream", *arguments)
        return samples.attach_examples(model, _build_examples(plan))

    def read_test_model(self, cfg: Config, location: str) -> StoredModel:
        return checkpoints.read_detector(checkpoints.fetch_weights_file(location, cfg))

    def adopt_protocol(self, cfg: Config, model: StoredModel, options: Mapping[str, object]) -> None:
        trained = model.info["run"].get("protocol", {})
        if "held_back" not in trained:
            raise FsdetError("The model does not come from a continual config. Score it with `fsdet eval MODEL DATA`.")
        cfg.few_shot.update({key: options.get(key, trained[key]) for key in ("shot", "support_seed")})

    def evaluate(self, cfg: Config, model: StoredModel, show_dir: Path | None) -> Evaluation:
        return run_test(cfg, model, run_on_rank_zero(partial(self._plan_test, cfg, model.info["classes"])), show_dir)

    def _plan_test(self, cfg: Config, classes: list[str]) -> EvaluationPlan:
        data = self._read_data(cfg)
        test_splits = data.get_splits(testing=True)
        training_splits = data.get_splits(testing=False)
        if set(test_splits) & set(training_splits):
            raise FsdetError(f"{data.root} has no `val` or `test` split beside `train`. Add one, or pass --no-test.")
        images, _ = match_class_names(data.list_records(test_splits), classes)
        boxes = BoxFile.write_to_cache(BoxList(classes, classes, images), data.root, get_cache_directory(cfg.cache_dir))
        protocol = {
            "protocol": ContinualExperiment.protocol,
            "shot_source": "seeded draw",
            "train_sets": training_splits,
            "test_set": test_splits[0],
            "test_pictures": len(images),
        }
        return EvaluationPlan(boxes, protocol)

    def _read_data(self, cfg: Config) -> UserData:
        data_root = self.read_experiment(cfg).data_root
        data = read_data(Path(data_root).expanduser() if data_root else self._generate_portals(cfg) / "pictures")
        data.validate_for_training()
        data.raise_errors()
        if data.task != "detection":
            raise FsdetError(f"{data.root} has one directory per class, and this config needs labeled boxes.")
        return data

    def _generate_portals(self, cfg: Config) -> Path:
        """Return the cache directory that holds the synthetic images and video of the config's support seed."""
        seed = self.read_experiment(cfg).support_seed
        directory = get_cache_directory(cfg.cache_dir) / "portals" / f"seed{seed}"
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                log.info("No --data-root was given: generating synthetic portals")
                with TemporaryDirectory(dir=directory.parent) as temporary_directory:
                    generated = Path(temporary_directory, directory.name)
                    write_portals(generated, seed)
                    generated.rename(directory)
        return directory


def _build_examples(plan: ContinualPlan) -> list[samples.Sample]:
    """Half of the held-back images validate the stream's updates. The stream trains on the rest, as latent tasks."""
    held_back = plan.held_back_images
    validation_count = math.ceil(len(held_back) / 2)
    validation = samples.select_balanced(held_back, lambda image: image.boxes, validation_count)
    validation += [image for image in held_back if not image.boxes][: validation_count - len(validation)]
    training = samples.select_examples(
        [*plan.training_images, *(image for image in held_back if image not in validation)]
    )
    training_sources = {sample.source for sample in training}
    held_out = [sample for sample in samples.select_examples(validation) if sample.source not in training_sources]
    return training + [replace(sample, held_out=True) for sample in held_out]
