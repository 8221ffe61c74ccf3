"""Trains the class-agnostic pixel branch from which `fsdet fit` starts, on VOC's base classes. See docs/fit.md."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from mmdet.registry import MODELS
from mmengine.registry import DefaultScope
from safetensors.torch import save_file

import fsdet_ext.det  # noqa: F401 (registers the components)
from fsdet_ext.apis.detection.fit import branch_training, samples
from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.base_heads import PIXEL_BRANCH_PATH
from fsdet_ext.apis.detection.fit.group_fitter import GroupFitter
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget
from fsdet_ext.apis.fitting import open_fit_config
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.engine.pretrained import read_pretrained_state
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.progress import track_steps

_ENCODER_WEIGHTS = "mobilenetv4_conv_small.e2400_r224_in1k"
_NOVEL_CLASSES = {"bird", "bus", "cow", "motorbike", "sofa"}  # of VOC's split 1
_CLASS_NAME = "object"
_OPTIONS = (
    *("model.num_classes=1", "model.backbone.patches=400", "model.pixel_branch.image_size=320"),
    *("pixel_training.train_cfg.effective_batch=4", "pixel_training.optim_wrapper.optimizer.lr=0.01"),
)
_CREDIT = (
    "Trained on PASCAL VOC 2007 (Everingham, Van Gool, Williams, Winn and Zisserman). "
    f"The encoder is the first layers of timm's {_ENCODER_WEIGHTS} (Ross Wightman; Apache-2.0)."
)


def select_records(records: list[ImageRecord], count: int) -> list[ImageRecord]:
    """Return the images without a novel class that have the most boxes, all under one class name."""
    base = [record for record in records if not any(box.label in _NOVEL_CLASSES for box in record.boxes)]
    base.sort(key=lambda record: -min(3, sum(not box.difficult for box in record.boxes)))
    return [record.replace_boxes(replace(box, label=_CLASS_NAME) for box in record.boxes) for record in base[:count]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a VOCdevkit directory")
    parser.add_argument("--images", type=int, default=450)
    parser.add_argument("--iterations", type=int, default=4000)
    args = parser.parse_args()
    records = select_records(read_data(args.data).list_records(["train"]), args.images)
    with open_fit_config("detection", args.data, None, None, False, _OPTIONS) as cfg:
        torch.manual_seed(cfg.randomness.seed)
        with DefaultScope.overwrite_default_scope("mmdet"):
            detector = MODELS.build(cfg.model).to(get_default_device()).eval()
        detector.backbone.init_weights()
        fitter = GroupFitter(cfg, detector, TensorStore(), TimeBudget())
        patch_count = samples.get_working_patch_count(fitter.detector)
        training_samples = samples.cut_all_samples(records, patch_count, 0, False, None, fitter.store)
        encoded = fitter.encoder.encode(training_samples, "Encoding the images")

        (branch,) = detector.pixel_branches
        pretrained = read_pretrained_state(_ENCODER_WEIGHTS)
        branch.encoder.load_state_dict({name: pretrained[name] for name in branch.encoder.state_dict()})
        branch_training.fit_input_statistics(branch, encoded, [_CLASS_NAME])
        for layer in branch.head.get_domain_layers():
            layer.requires_grad_(False)
        augmentations = Augmentations(mirrored=[_CLASS_NAME], rotated=[_CLASS_NAME])
        dataset = branch_training.BranchDataset(branch, encoded, [_CLASS_NAME], augmentations, fitter.store)
        with track_steps("Training", args.iterations) as step_callback:
            branch_training.train_branch(fitter.cfg, branch, dataset, args.iterations, step_callback)

    domain_tensors = {layer.weight.data_ptr() for layer in branch.head.get_domain_layers()}
    state = {
        name: tensor.cpu().half().contiguous()
        for name, tensor in branch.state_dict().items()
        if name.startswith(("encoder.", "head."))
        and tensor.is_floating_point()
        and tensor.data_ptr() not in domain_tensors
    }
    save_file(state, PIXEL_BRANCH_PATH, {"credit": _CREDIT})
    print(f"{PIXEL_BRANCH_PATH}: {PIXEL_BRANCH_PATH.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
