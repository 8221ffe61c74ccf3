"""`fit --time-budget` and `--unlabeled`."""

import argparse
import itertools
import shutil

import numpy as np
import pytest
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.detection.fit import group_fitter, time_budget
from fsdet_ext.cli.fit import parse_duration
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.datasets.media.frame_source import FrameSource
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.errors import FsdetError

QUICK = "model.backbone.patches=48", "views=1", "folds=2", "validation_images=1"


@MODELS.register_module(force=True)
class LabelSwappingReviewer(Reviewer):
    min_score_ratio = 0.3

    def review(self, image, detections, track_lengths):
        return InstanceData(bboxes=detections.bboxes, scores=np.ones(len(detections)), labels=1 - detections.labels)


def test_durations():
    assert list(map(parse_duration, ["90", "1.5m", "2 min", "1H", "30s"])) == [90, 90, 120, 3600, 30]
    for text in ("0", "-5", "soon", "5 days", "nan", ""):
        with pytest.raises(argparse.ArgumentTypeError, match="positive duration"):
            parse_duration(text)


def test_the_first_step_is_not_timed(monkeypatch):
    monkeypatch.setattr(time_budget.time, "monotonic", iter([50, 52, 54, 56]).__next__)
    assert time_budget.measure_step_seconds(lambda count, callback: [callback() for _ in range(count)]) == 2


@pytest.mark.pretrained
def test_a_time_budget_scales_both_schedules(small_fit, monkeypatch):
    """Steps take 100 s and 10 s, so the requested schedule takes 2,800 s. Proposals take 80 s, and 10% is reserved."""
    durations = itertools.cycle([100, 10])
    monkeypatch.setattr(group_fitter, "measure_step_seconds", lambda train: next(durations))
    monkeypatch.setattr(time_budget.TimeBudget, "get_remaining_seconds", lambda budget: budget.seconds)
    options = *QUICK, "folds=0", "train_cfg.max_iters=20", "pixel_training.train_cfg.max_iters=80"
    model = fsdet_ext.fit(small_fit / "data", cfg_options=options, time_budget=400)
    cfg = Config.fromstring(model.config_text, ".py")
    assert (cfg.train_cfg.max_iters, cfg.pixel_training.train_cfg.max_iters, cfg.time_budget) == (2, 8, None)


def test_frames_are_spaced_evenly_over_images_and_videos(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    with write_video(tmp_path / "b.mp4", 5) as add_frame:
        for _ in range(20):
            add_frame(Image.new("RGB", (16, 16)))
    source = FrameSource([tmp_path], None, None)
    assert [frame.index for frame in source.read_evenly(5)] == [None, 0, 5, 10, 15]
    assert [frame.index for frame in source.read_evenly(1)] == [None]


@pytest.mark.slow
@pytest.mark.pretrained
def test_self_training_is_applied_only_if_it_passes_the_gate(small_fit, write_shapes, tmp_path):
    """The pseudo-labels have the wrong classes. The control run, with the gate open, shows that they are trained on."""
    unlabeled = write_shapes(tmp_path / "unlabeled", ["star", "disc"], 8, 7)
    shutil.copy(small_fit / "data/train/0_0.png", unlabeled)

    def fit_model(*options):
        options += ("self_training.reviewer.type=LabelSwappingReviewer", "train_cfg.max_iters=4")
        return fsdet_ext.fit(small_fit / "data", cfg_options=(*QUICK, *options), unlabeled=unlabeled).stored

    gated = fit_model()
    opened = fit_model("self_training.tolerance=100")
    records = [model.info["run"]["training"]["fit"]["self_training"] for model in (gated, opened)]
    assert [(record["outcome"], record["images"]) for record in records] == [("refused", 8), ("taken", 8)]
    assert opened.info["run"]["estimate"]["value"] < gated.info["run"]["estimate"]["value"] - 10
    assert not gated.state["heads.0.prototypes.means"].equal(opened.state["heads.0.prototypes.means"])


def test_missing_unlabeled_data_is_named_before_training(small_fit, tmp_path):
    with pytest.raises(FsdetError, match="nowhere does not exist"):
        fsdet_ext.fit(small_fit / "data", unlabeled=tmp_path / "nowhere")
    with pytest.raises(FsdetError, match="time_budget must be a positive number"):
        fsdet_ext.fit(small_fit / "data", time_budget=-1)
