"""Runs docs/mmdet.md: each component on a stock Faster R-CNN, in a user's config."""

import re
import shlex
import shutil

import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.visualization import DetLocalVisualizer
from mmengine.runner import CheckpointLoader

from fsdet_ext.bundled import find_config
from fsdet_ext.cli import build_parser
from fsdet_ext.datasets.voc import VocData

CLASSES = ["disc", "square", "star", "moon"]
# What a user adds to my_detector.py for their data, and what makes the test fast.
USER_SETTINGS = """
data = dict(data_root={root!r}, ann_file={labels!r}, data_prefix=dict(img=""), metainfo=dict(classes={classes!r}))
train_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(data, pipeline=[
    dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="PackDetInputs")]))
val_dataloader = test_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(data, pipeline=[
    dict(type="LoadImageFromFile"), dict(type="Resize", scale=(120, 90)), dict(type="PackDetInputs")]))
val_evaluator = test_evaluator = dict(ann_file={labels!r})
train_cfg = dict(max_epochs=1)
param_scheduler = [dict(type="ConstantLR", factor=1.0)]
optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=0.0), clip_grad=dict(max_norm=1e6))
randomness = dict(seed=0)
model = dict(
    data_preprocessor=dict(std=[58.0, 58.0, 58.0]),
    backbone=dict(depth=18, init_cfg=None),
    train_cfg=dict(rcnn=dict(sampler=dict(num=8))),
    test_cfg=dict(rpn=dict(max_per_img=8), rcnn=dict(score_thr=0.0)),
    {modules}
)
"""
FPN = "faster-rcnn_r50_fpn_1x_coco.py"
DETECTORS = {
    "fpn": (
        FPN,
        """neck=dict(in_channels=[64, 128, 256, 512]),
        roi_head=dict(bbox_head=dict(num_classes=4, fc_out_channels=32))""",
    ),
    "c4": (
        "faster-rcnn_r50-caffe_c4-1x_coco.py",
        """rpn_head=dict(in_channels=256, feat_channels=32), roi_head=dict(shared_head=dict(depth=18, init_cfg=None),
        bbox_roi_extractor=dict(out_channels=256), bbox_head=dict(in_channels=512, num_classes=4))""",
    ),
}


@pytest.fixture(params=DETECTORS)
def project(request, repo, scenes, tmp_path, monkeypatch, write_coco, fsdet):
    """The page's files in a fresh directory. Returns a function that trains one of them."""
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", (repo / "docs/mmdet.md").read_text(), re.DOTALL):
        (tmp_path / name).write_text(code)
    images = VocData(scenes).read_set("2007/test")[:2]
    write_coco(tmp_path / "labels.json", images, CLASSES)
    for index, image in enumerate(images):
        directory = tmp_path / "data/mini-imagenet" / str(index)
        directory.mkdir(parents=True)
        shutil.copy(scenes / image.path, directory)
    if request.param == "c4":
        (tmp_path / "with_amplification_c4.py").replace(tmp_path / "with_amplification.py")
    base, modules = DETECTORS[request.param]
    settings = USER_SETTINGS.format(
        root=str(scenes), labels=str(tmp_path / "labels.json"), classes=CLASSES, modules=modules
    )
    (tmp_path / "my_detector.py").write_text((tmp_path / "my_detector.py").read_text().replace(FPN, base) + settings)

    def train(name, *flags):
        DetLocalVisualizer._instance_dict.clear()  # or the first instance would keep writing to its work directory
        log = fsdet("train", f"{name}.py", "--work-dir", name, *flags).out
        return log, CheckpointLoader.load_checkpoint(f"{name}/epoch_1.pth", "cpu")["state_dict"]

    return train


def test_gradient_control_and_amplification(project):
    backbone = "backbone.layer3"
    head = "roi_head.bbox_head.fc_cls.weight"
    _, stock = project("my_detector")
    _, controlled = project("with_gradient_control")
    assert torch.equal(controlled[head], stock[head])  # after one update
    assert any(not torch.equal(controlled[key], stock[key]) for key in stock if key.startswith(backbone))
    log, amplified = project("with_amplification")
    assert "bank's 2 classes" in log and set(amplified) == set(stock) and not torch.equal(amplified[head], stock[head])
    resume_options = "--cfg-options", "train_cfg.max_epochs=2", "load_from=my_detector/epoch_1.pth"
    log, _ = project("with_amplification", "--resume", *resume_options)
    assert "resumed epoch: 1" in log and "with_amplification/epoch_1.pth" in log


@pytest.mark.pretrained
def test_calibration(project, fsdet, scenes):
    size_option = "--cfg-options", "model.calibration.size=(128,96)"
    _, state = project("with_calibration", *size_option)
    assert state["calibration.prototypes.means"].shape == (4, 768)
    inferencer = DetInferencer("with_calibration/with_calibration.py", "with_calibration/epoch_1.pth", palette="random")
    assert torch.equal(inferencer.model.calibration.prototypes.means.cpu(), state["calibration.prototypes.means"])
    assert inferencer(str(scenes / "VOC2007/JPEGImages/test0000.jpg"))["predictions"][0]["scores"]
    project("my_detector")  # a checkpoint from before calibration was added
    outcome = fsdet("test", "with_calibration.py", "my_detector/epoch_1.pth", *size_option)
    assert "Computing calibration prototypes" in outcome.err and "coco/bbox_mAP" in outcome.out


def test_commands_and_links_in_the_docs_exist(repo):
    for page in (repo / "README.md", *(repo / "docs").glob("*.md")):
        text = page.read_text().replace("\\\n", " ")
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
        for subcommand, arguments in re.findall(
            r"^\s*(?:fsdet |python tools/)([a-z_]+)(?:\.py)?(.*)$", text, re.MULTILINE
        ):
            if "$" not in arguments and subcommand not in (
                "benchmark",
                "scaling",
                "stream_experiments",
                "labeling_experiments",
            ):
                args = build_parser().parse_args([subcommand, *shlex.split(arguments, comments=True)])
                if "configs/" in (getattr(args, "config", None) or ""):
                    find_config(args.config)
