"""The frozen detector's throughput from JPEG files, without a feature cache."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner

import fsdet_ext
from fsdet_ext.apis.detection.fit.base_heads import read_base_head
from fsdet_ext.bundled import find_config
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.hooks.prototype_hook import PrototypeHook
from fsdet_ext.engine.model_file import StoredModel, write_model_file
from fsdet_ext.engine.stages import resolve_device_settings
from fsdet_ext.files import write_json
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.structures.metadata import ModelMetadata

from . import paper
from .common import Row, Setup, initialize_mmdet, time_alternately

_CONFIG_NAME = "fsod/frozen/voc_split1_1shot.py"
_ROUND_COUNT = 3
_PROTOTYPE_BOXES_PER_CLASS = 3  # the number does not affect a training step's time


def _read_benchmark_config(setup: Setup, num_classes: int) -> Config:
    initialize_mmdet()
    cfg = read_config(find_config(_CONFIG_NAME))
    cfg.model.num_classes = num_classes
    if not setup.data_root:
        cfg.model.backbone.weights = None
    if setup.is_smoke_test:
        cfg.model.backbone.patches = 20
    FrozenDetector.complete_config(cfg)
    resolve_device_settings(cfg)
    return cfg


def _write_model(setup: Setup) -> Path:
    """Return the file of a detector with the bundled head, which has VOC's 15 base classes."""
    path = setup.temporary_directory / "frozen.safetensors"
    if path.exists():
        return path
    head_state = read_base_head()
    cfg = _read_benchmark_config(setup, num_classes=len(head_state["prototypes.shots"]))
    model = MODELS.build(cfg.model)
    model.backbone.init_weights()
    model.heads[0].load_state_dict(head_state)
    metadata = ModelMetadata(
        task="detection",
        classes=list(map(str, range(model.num_classes))),
        model=cfg.to_dict()["model"],
        pipeline=model.get_test_pipeline(),
        score_threshold=cfg.score_threshold,
        run={"training": {}},
    )
    write_model_file(path, StoredModel(model.state_dict(), metadata))
    return path


def compare_with_stock(setup: Setup) -> Row:
    """Time inference at batch 1 against stock Faster R-CNN. The detectors differ, so no results are compared."""
    paths = [record.path for record in setup.take_records(setup.choose_count(cpu=12, cuda=12))]
    functions = {}
    for precision in dict.fromkeys((setup.precision, "fp32")):
        model = fsdet_ext.load(_write_model(setup), device=str(setup.device), precision=precision, batch_size=1)
        functions[precision] = partial(model.predict, paths)
    cfg = paper.read_benchmark_config(setup)
    stock = paper.build_stock_detector(cfg, setup).eval()
    stock_records = setup.take_records(setup.choose_count(cpu=1, cuda=12))
    functions["baseline"] = partial(paper.detect_files, stock, paper.build_pipeline(cfg), stock_records)
    timings = time_alternately(functions, setup.choose_count(cpu=_ROUND_COUNT, cuda=_ROUND_COUNT))
    return Row(
        ours_s=timings[setup.precision].seconds / len(paths),
        ours_fp32_s=timings["fp32"].seconds / len(paths),
        baseline_s=timings["baseline"].seconds / len(stock_records),
        baseline=paper.BASELINE,
        batch_size=1,
        precision=setup.precision,
    )


def measure_inference(setup: Setup, batch_size: int) -> Row:
    """Time `predict` on a list of paths, including decoding and the conversion of the results."""
    model = fsdet_ext.load(_write_model(setup), device=str(setup.device), batch_size=batch_size)
    image_count = setup.choose_count(cpu=16, cuda=max(160, 60 * batch_size), smoke=batch_size)
    paths = [record.path for record in setup.take_records(image_count)]
    round_count = setup.choose_count(cpu=_ROUND_COUNT, cuda=_ROUND_COUNT)
    (timing,) = time_alternately({"ours": partial(model.predict, paths)}, round_count).values()
    return Row(
        ours_s=timing.seconds / image_count,
        batch_size=batch_size,
        precision=setup.precision,
        details={"detections_per_image": sum(map(len, timing.result)) / image_count},
    )


def measure_training(setup: Setup, batch_size: int) -> Row:
    """Time base-stage updates: the config's data loader, and `train_step` with its optimizer."""
    classes = sorted({box.label for record in setup.records for box in record.boxes})
    annotation_path = setup.temporary_directory / "boxes.json"
    write_json(annotation_path, BoxList(classes, (), setup.records).to_json())
    cfg = _read_benchmark_config(setup, len(classes))
    cfg.model.merge(cfg.base_stage.model)
    cfg.train_dataloader.dataset.ann_file = str(annotation_path)
    cfg.train_dataloader.update(batch_size=batch_size, sampler=dict(type="InfiniteSampler"))
    loader = Runner.build_dataloader(cfg.train_dataloader, seed=0)

    model = MODELS.build(cfg.model)
    model.init_weights()
    prepare_detector(model.to(setup.device), setup.precision)
    PrototypeHook(_PROTOTYPE_BOXES_PER_CLASS).before_train(SimpleNamespace(model=model, train_dataloader=loader))
    optim_wrapper = build_optim_wrapper(model.train(), cfg.base_stage.optim_wrapper)
    batches = iter(loader)
    step_count = setup.choose_count(cpu=max(1, 8 // batch_size), cuda=40)

    @torch.enable_grad()
    def run_steps() -> None:
        for _ in range(step_count):
            model.train_step(next(batches), optim_wrapper)

    (timing,) = time_alternately({"ours": run_steps}, setup.choose_count(cpu=_ROUND_COUNT, cuda=_ROUND_COUNT)).values()
    return Row(
        ours_s=timing.seconds / (step_count * batch_size),
        batch_size=batch_size,
        precision=setup.precision,
        details={"num_workers": loader.num_workers},
    )
