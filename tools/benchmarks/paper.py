"""The detector of Huang, Dou and Xiao (2024) against stock mmdet, with the same random weights and no calibration.

The variants are "ours" (at the device's default precision), "ours_fp32", "baseline" (mmdet's default, fp32) and, on
CUDA, "baseline_amp" (mmengine's fp16 AMP).
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.runner.amp import autocast
from mmengine.structures import InstanceData

from fsdet_ext.bundled import find_config
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.transforms.loading import replace_image_loader, restore_tuples
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.hooks.gradient_control_hook import GradientControlHook
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.models.detector_setup import prepare_detector
from fsdet_ext.structures.annotations import ImageRecord, filter_classes

from .common import Row, Setup, Timing, check_difference, initialize_mmdet, time_alternately

BASELINE = "stock mmdet Faster R-CNN, ResNet-101 C4, 800 pixels, fp32, random weights, no calibration"
_CONFIG_NAME = "fsod/voc_split1_1shot.py"
_SCORE_TOLERANCE = 0.005
_RELATIVE_LOSS_TOLERANCE = 0.05  # a rounding difference can change which proposals are sampled
_AP_TOLERANCE = 0.3
_STOCK_ROI_EXTRACTOR = dict(
    type="SingleRoIExtractor",
    roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0),
    out_channels=1024,
    featmap_strides=[16],
)

Batch = dict[str, list[Any]]  # as mmdet's data loaders yield it


def read_benchmark_config(setup: Setup) -> Config:
    cfg = read_config(find_config(_CONFIG_NAME))
    cfg.model.update(calibration=None, neck=None)
    cfg.model.roi_head.bbox_head.dropout = 0.0  # the stock head has none
    cfg.model.backbone.init_cfg.weights = None
    cfg.model.roi_head.shared_head.init_cfg.weights = None
    cfg.optim_wrapper.optimizer.lr = 0.0  # so that every round does the same work
    if setup.is_smoke_test:
        cfg.model.backbone.depth = 50
        cfg.model.train_cfg.rcnn.sampler.num = 4
        cfg.model.test_cfg.rpn.max_per_img = 4
        cfg.test_dataloader.dataset.pipeline[1].scale = (64, 48)
    return cfg


def build_pipeline(cfg: Config, is_training: bool = False) -> Compose:
    """Training uses the test size, which is the largest of its sizes."""
    load, *transforms = replace_image_loader(cfg.test_dataloader.dataset.pipeline)
    return Compose([load, dict(type="LoadAnnotations"), *transforms] if is_training else [load, *transforms])


def build_stock_detector(cfg: Config, setup: Setup) -> BaseDetector:
    settings = copy.deepcopy(cfg.model)
    del settings.calibration, settings.roi_head.bbox_head.dropout
    settings.type = "FasterRCNN"
    settings.roi_head.bbox_head.update(type="BBoxHead", with_avg_pool=True, roi_feat_size=4)
    initialize_mmdet()
    model = MODELS.build(settings)
    model.init_weights()
    return model.to(setup.device)


def _build_variants(cfg: Config, setup: Setup, frozen: Sequence[str] = ()) -> dict[str, BaseDetector]:
    stock = build_stock_detector(cfg, setup)
    for name in frozen:
        stock.get_submodule(name).requires_grad_(False)
    precisions = (
        {"ours": setup.precision} if setup.precision == "fp32" else {"ours": setup.precision, "ours_fp32": "fp32"}
    )
    models = {}
    for name, precision in precisions.items():
        models[name] = MODELS.build(copy.deepcopy(cfg.model)).to(setup.device)
        models[name].load_state_dict(stock.state_dict())
        prepare_detector(models[name], precision, frozen)
    models["baseline"] = stock
    if setup.device.type == "cuda":
        models["baseline_amp"] = copy.deepcopy(stock)
        # From 10,000 boxes on, mmcv's `batched_nms` takes a path that fails on fp16 scores.
        rpn_proposal = models["baseline_amp"].train_cfg.rpn_proposal
        rpn_proposal.nms.split_thr = rpn_proposal.nms_pre + 1
    return models


def _build_batch(pipeline: Compose, records: Sequence[ImageRecord]) -> Batch:
    samples = []
    for record in records:
        instances = [{"bbox": box.xyxy, "bbox_label": 0, "ignore_flag": 0} for box in record.boxes]
        samples.append(pipeline({"img_path": record.path, "img_id": 0, "instances": instances}))
    return pseudo_collate(samples)


def _take_landscape_records(setup: Setup, count: int) -> list[ImageRecord]:
    """mmdet's batch sampler groups images by orientation too."""
    return [record for record in setup.records if record.width > record.height][:count]


def _detect_batch(model: BaseDetector, batch: Batch, use_amp: bool = False) -> list[InstanceData]:
    with autocast(enabled=use_amp):
        return [sample.pred_instances.cpu() for sample in model.test_step(batch)]


def detect_files(
    model: BaseDetector, pipeline: Compose, records: Sequence[ImageRecord], use_amp: bool = False
) -> list[InstanceData]:
    """Decode, resize and detect one image at a time."""
    detections = []
    for record in records:
        sample = pipeline({"image": read_image(Path(record.path)), "img_id": 0, "img_path": None})
        detections += _detect_batch(model, pseudo_collate([sample]), use_amp)
    return detections


def measure_prediction(setup: Setup) -> Row:
    """Time inference from image files, at batch 1."""
    cfg = read_benchmark_config(setup)
    models = _build_variants(cfg, setup)
    records = setup.take_records(setup.choose_count(cpu=1, cuda=8))
    detect = partial(detect_files, pipeline=build_pipeline(cfg), records=records)
    row = _time_inference(models, detect, setup, image_count=len(records), batch_size=1)
    if setup.trained_model_path:
        row["details"] = {**row["details"], **_compare_trained_ap(setup.trained_model_path, setup)}
    return row


def measure_inference(setup: Setup, batch_size: int) -> Row:
    """Time `test_step` on a decoded and resized batch in host memory."""
    cfg = read_benchmark_config(setup)
    models = _build_variants(cfg, setup)
    batch = _build_batch(build_pipeline(cfg), _take_landscape_records(setup, batch_size))
    return _time_inference(models, partial(_detect_batch, batch=batch), setup, batch_size, batch_size)


def _time_inference(
    models: Mapping[str, BaseDetector],
    detect: Callable[..., list[InstanceData]],
    setup: Setup,
    image_count: int,
    batch_size: int,
) -> Row:
    functions = {name: partial(detect, model.eval(), use_amp=name == "baseline_amp") for name, model in models.items()}
    timings = time_alternately(functions, setup.choose_count(cpu=3, cuda=5 if image_count > 1 else 21))
    # Random weights score all boxes nearly alike, so the sorted scores are compared, and not the boxes.
    pairs = zip(_get_fp32_timing(timings).result, timings["baseline"].result, strict=True)
    difference = max((actual.scores - expected.scores).abs().max().item() for actual, expected in pairs)
    details = {"score_difference": check_difference("scores", difference, _SCORE_TOLERANCE)}
    return _build_row(timings, setup, image_count, batch_size, details)


@torch.no_grad()
def _compare_trained_ap(model_path: Path, setup: Setup) -> dict[str, float]:
    """Return a trained model's AP on VOC's `val`, with calibration: optimized, and as stock mmdet runs it."""
    stored = read_model_file(model_path)
    classes = stored.info["classes"]
    ground_truth = BoxList(classes, (), filter_classes(setup.records, classes))
    pipeline = Compose(restore_tuples(replace_image_loader(stored.info["pipeline"])))
    scores: dict[str, float] = {}
    for name in ("ours", "baseline"):
        settings = ConfigDict(stored.info["model"])
        if name == "baseline":
            settings.roi_head.bbox_roi_extractor = _STOCK_ROI_EXTRACTOR
        model = MODELS.build(settings).to(setup.device).eval()
        model.load_state_dict(stored.state)
        if name == "ours":
            prepare_detector(model, setup.precision)
        overall = score_detections(ground_truth, detect_files(model, pipeline, ground_truth.images), "coco")["overall"]
        scores |= {f"{name}_{metric}": overall[metric] for metric in ("AP", "AP50")}
    check_difference("AP", abs(scores["ours_AP"] - scores["baseline_AP"]), _AP_TOLERANCE)
    return scores


def measure_training(setup: Setup, batch_size: int | None = None) -> Row:
    """Time a fine-tuning `train_step` on a batch in host memory: by default the config's on CUDA, else one image."""
    cfg = read_benchmark_config(setup)
    batch_size = batch_size or setup.choose_count(cpu=1, cuda=cfg.train_dataloader.batch_size)
    models = _build_variants(cfg, setup, cfg.frozen)
    batch = _build_batch(build_pipeline(cfg, is_training=True), _take_landscape_records(setup, batch_size))
    steps = {name: _build_training_step(cfg, name, model, batch) for name, model in models.items()}
    timings = time_alternately(steps, setup.choose_count(cpu=3, cuda=9 if batch_size > 1 else 21))
    difference = abs(_get_fp32_timing(timings).result / timings["baseline"].result - 1)
    details = {"relative_loss_difference": check_difference("the loss", difference, _RELATIVE_LOSS_TOLERANCE)}
    return _build_row(timings, setup, batch_size, batch_size, details)


def _build_training_step(cfg: Config, variant: str, model: BaseDetector, batch: Batch) -> Callable[[], float]:
    """Return a function that makes one update and returns its loss. Our variants use gradient control."""
    if variant.startswith("ours"):
        hook_cfg = next(hook for hook in cfg.custom_hooks if hook.type == GradientControlHook.__name__)
        GradientControlHook(hook_cfg.rpn_scale, hook_cfg.rcnn_scale).attach(model)
        wrapper_cfg = cfg.optim_wrapper
    else:
        wrapper_type = "AmpOptimWrapper" if variant == "baseline_amp" else "OptimWrapper"
        wrapper_cfg = dict(type=wrapper_type, optimizer=cfg.optim_wrapper.optimizer)
    optim_wrapper = build_optim_wrapper(model.train(), wrapper_cfg)

    @torch.enable_grad()
    def run_step() -> float:
        torch.manual_seed(0)  # every variant samples the same anchors and proposals
        return model.train_step(batch, optim_wrapper)["loss"].item()

    return run_step


def _get_fp32_timing[T](timings: Mapping[str, Timing[T]]) -> Timing[T]:
    return timings.get("ours_fp32", timings["ours"])


def _build_row[T](
    timings: Mapping[str, Timing[T]], setup: Setup, image_count: int, batch_size: int, details: Mapping[str, float]
) -> Row:
    row = Row(
        ours_s=timings["ours"].seconds / image_count,
        ours_fp32_s=_get_fp32_timing(timings).seconds / image_count,
        baseline_s=timings["baseline"].seconds / image_count,
        baseline=BASELINE,
        batch_size=batch_size,
        precision=setup.precision,
        details=details,
    )
    if "baseline_amp" in timings:
        row["baseline_amp_s"] = timings["baseline_amp"].seconds / image_count
    return row
