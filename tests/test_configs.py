import copy
from pathlib import Path

import pytest
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine.registry import init_default_scope

from fsdet_ext.apis.detection.benchmark import stages
from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile
from fsdet_ext.apis.detection.predictor import COMPONENTS
from fsdet_ext.bundled import find_config, list_bundled_configs
from fsdet_ext.data.scenes import write_scenes
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.model_file import check_components
from fsdet_ext.engine.stages import resolve_device_settings
from tests.plugins.devices import simulate_cuda

RANDOM_WEIGHTS = [f"model.{name}.init_cfg.weights=None" for name in ("backbone", "roi_head.shared_head")]


def build_stage_configs(name):
    cfg = read_config(find_config(name))
    experiment = stages.read_experiment(cfg)
    base = BoxFile(Path("boxes.json"), Path(), experiment.base)
    shots = BoxFile(Path("boxes.json"), Path(), experiment.classes)
    return stages.build_base_config(cfg, base), stages.build_finetune_config(cfg, shots, base), shots


@pytest.mark.parametrize("name", [name for name in list_bundled_configs() if name.startswith("fsod/")])
def test_every_config_builds_and_fits_in_a_model_file(name):
    init_default_scope("mmdet")
    base, finetune, shots = build_stage_configs(name)
    for stage in (base, finetune):
        with torch.device("meta"):
            modules = dict(MODELS.build(copy.deepcopy(stage.model)).named_modules())
        assert set(stage.frozen) <= set(modules)
        assert all(HOOKS.build(hook) for hook in stage.custom_hooks)
    assert [head.num_classes for head in stages.get_class_heads(finetune.model)] == [len(shots.classes)]
    assert base.model.get("calibration") is None
    assert not stages.has_amplification(base.model)
    metadata = stages.build_metadata(finetune, shots.classes, "", {})
    check_components([metadata["model"], metadata["pipeline"]], COMPONENTS, Path(name))


@pytest.mark.parametrize(
    ("name", "iterations", "min_size"), [("voc_split1_1shot", (15000, 800), 480), ("coco_1shot", (110000, 1000), 640)]
)
def test_the_settings_of_huang_dou_and_xiao(name, iterations, min_size):
    base, finetune, _ = build_stage_configs(f"fsod/{name}.py")
    stage_configs = base, finetune
    assert [(stage.custom_hooks[0].rpn_scale, stage.custom_hooks[0].rcnn_scale) for stage in stage_configs] == [
        (0.25, 0.75),
        (0, 0.1),
    ]
    assert [(stage.optim_wrapper.optimizer.lr, stage.train_cfg.effective_batch) for stage in stage_configs] == [
        (0.02, 16),
        (0.01, 16),
    ]
    assert [stage.model.roi_head.bbox_head.dropout for stage in stage_configs] == [0, 0.8]
    assert tuple(stage.train_cfg.max_iters for stage in stage_configs) == iterations
    assert min(base.train_dataloader.dataset.pipeline[2].scales) == (1333, min_size)
    model = finetune.model
    assert (model.backbone.depth, model.neck.num_samples, model.neck.top_d, model.calibration.alpha) == (
        101,
        50,
        300,
        0.6,
    )
    assert model.calibration.backbone.startswith("convnext_xlarge") and finetune.few_shot.protocol == "novel"


def test_dataloader_defaults_follow_the_device():
    cfg = read_config(find_config("fsod/voc_split1_1shot.py"))
    cfg.precision = "fp32"
    cfg.train_dataloader.num_workers = 1
    with simulate_cuda():
        resolve_device_settings(cfg)
    keys = "batch_size", "num_workers", "pin_memory"
    assert [cfg.train_dataloader[key] for key in keys] == [4, 1, True]
    assert [cfg.test_dataloader[key] for key in keys] == [8, 4, True]


@pytest.fixture
def train_one_step(fsdet, tmp_path, read):
    """A real update in each stage and a test, on generated scenes with random weights."""

    def run(config, *options):
        write_scenes(tmp_path, {"train": [["disc"], ["star"]], "test": [["star"]]})
        options += "few_shot.base_classes=[disc]", "few_shot.novel_classes=[star]", f"cache_dir={tmp_path}"
        options += *(f"{stage}train_cfg.max_iters=1" for stage in ("", "base_stage.")), "train_dataloader.num_workers=0"
        options += tuple(f"{stage}train_cfg.effective_batch=1" for stage in ("", "base_stage."))
        data = "--data-root", tmp_path, "--train-sets", "2007/train", "--test-set", "2007/test"
        fsdet("train", config, *data, "--work-dir", tmp_path, "--cfg-options", *options)
        assert read(tmp_path / "metrics.json")["novel"]["AP50"] is not None
        files = *tmp_path.glob("base/*/model.safetensors"), tmp_path / "model.safetensors"
        base, tuned = (read_stored_model(file).state for file in files)
        same_shape = [key for key in base if base[key].shape == tuned[key].shape]
        return tuned, {key for key in same_shape if not torch.equal(base[key], tuned[key])}

    return run


@pytest.mark.slow
def test_the_full_size_config_takes_real_steps(train_one_step):
    fewer = "model.train_cfg.rcnn.sampler.num=32", "model.test_cfg.rpn.max_per_img=32"  # boxes per image
    calibration = "model.calibration.weights=None", "model.calibration.size=(192,128)"
    tuned, changed = train_one_step("fsod/voc_split1_1shot.py", *RANDOM_WEIGHTS, *fewer, *calibration)
    assert tuned["calibration.prototypes.means"].shape == (1, 2048)
    assert {"backbone.layer3.22.conv3.weight", "rpn_head.rpn_conv.weight"} <= changed
    assert not any(key.startswith(("roi_head.shared_head", "backbone.layer2")) for key in changed)


SMALL_INPUTS = (
    "train_dataloader.dataset.pipeline.2.scales=[(128,96)]",
    "test_dataloader.dataset.pipeline.1.scale=(128,96)",
    "model.train_cfg.rcnn.sampler.num=8",
    "model.test_cfg.rpn.max_per_img=8",
)


def test_tfa_fine_tunes_the_last_layers_only(train_one_step):
    _, changed = train_one_step(
        "fsod/baselines/tfa_voc_split1_1shot.py", RANDOM_WEIGHTS[0], *SMALL_INPUTS, "few_shot.protocol=novel"
    )
    assert changed and all(".fc_cls." in key or ".fc_reg." in key for key in changed)


def test_defrcn_learns_its_affines_and_calibrates_novel_classes_by_logits(train_one_step):
    options = "model.calibration.weights=None", "model.calibration.size=(128,96)", "few_shot.protocol=generalized"
    tuned, changed = train_one_step(
        "fsod/baselines/defrcn_voc_split1_1shot.py", *RANDOM_WEIGHTS, *SMALL_INPUTS, *options
    )
    assert {"rpn_head.affine.bias", "roi_head.bbox_roi_extractor.affine.bias"} <= changed
    assert tuned["calibration.prototypes.means"].shape == (2, 1000)
    assert tuned["calibration.prototypes.counts"].tolist() == [0, 1]
