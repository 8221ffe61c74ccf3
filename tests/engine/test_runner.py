"""StageRunner, UpdateLoop and the checkpoint hook, on a linear regression."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, METRICS
from torch.utils.data import Dataset

from fsdet_ext.engine.checkpoints import read_checkpoint, read_stored_model
from fsdet_ext.engine.precision import autocast
from fsdet_ext.engine.runner import StageRunner, train_module
from fsdet_ext.errors import FsdetError
from tests.plugins.devices import count_host_syncs, simulate_cuda

INFO = {"classes": ["a"], "start": "digest"}
COLLATE = dict(type="default_collate")
EMA_HOOK = dict(type="EMAHook", momentum=0.25)


class NoisyDataset(Dataset):
    metainfo = {"classes": ["a"]}  # noqa: RUF012

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"inputs": torch.rand(16) + index / 6 + random.random() + np.random.rand()}

    def __deepcopy__(self, memo):
        raise AssertionError("The data set was copied")


class Regressor(BaseModel):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)
        torch.nn.init.eye_(self.linear.weight)
        torch.nn.init.zeros_(self.linear.bias)
        self.dtype = dtype

    def forward(self, inputs, mode):
        with autocast(inputs.device, self.dtype):
            outputs = self.linear(torch.nn.functional.dropout(inputs, 0.2, self.training)).float()
        if mode == "loss":
            return {"loss_l2": 4 * outputs.square().mean(), "loss_l1": outputs.abs().mean()}
        return [{"bias": float(self.linear.bias[0])} for _ in inputs]


@METRICS.register_module(force=True)
class BiasMetric(BaseMetric):
    """Reports the first bias, which falls throughout the first iterations."""

    default_prefix = "test"

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        return results[0]


@HOOKS.register_module(force=True)
class InterruptHook(Hook):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.iteration:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def skip_config_formatting(monkeypatch):
    monkeypatch.setattr(Config, "pretty_text", "")  # it takes most of a Runner's start-up time


def build_config(directory, validation=False, **options):
    cfg = Config(
        dict(
            model=Regressor(),
            work_dir=str(directory),
            default_scope="mmengine",
            precision="fp32",
            randomness=dict(seed=0),
            train_dataloader=dict(batch_size=2, dataset=NoisyDataset(), collate_fn=COLLATE),
            train_cfg=dict(type="UpdateLoop", max_iters=8, effective_batch=4),
            optim_wrapper=dict(type="GuardedOptimWrapper", max_norm=1.0, optimizer=dict(type="MuonAdam", lr=0.02)),
            param_scheduler=dict(type="WarmupDropLR", warmup=0.25, decay=0.5),
            default_hooks=dict(
                checkpoint=dict(type="CheckpointHook", interval=2),
                logger=dict(type="LoggerHook", interval=4, log_metric_by_epoch=False),
            ),
            log_processor=dict(by_epoch=False),
        )
    )
    if validation:
        cfg.val_cfg = {}
        cfg.val_dataloader = dict(batch_size=6, dataset=NoisyDataset(), sampler=range(6), collate_fn=COLLATE)
        cfg.val_evaluator = dict(type="BiasMetric")
        cfg.train_cfg.val_interval = 2
    for key, value in options.items():  # `merge_from_dict` would copy the built objects
        *parents, name = key.split("__")
        block = cfg
        for parent in parents:
            block = block[parent]
        block[name] = value
    return cfg


def run_stage(directory, validation=False, **options):
    cfg = build_config(directory, validation, **options)
    with closing(StageRunner(cfg, INFO, lambda _: None, lambda _: None, training=True)) as runner:
        assert runner.train() is cfg.model
    return runner


def interrupt_and_resume(directory, iteration, custom_hooks=(), **options):
    with pytest.raises(KeyboardInterrupt):
        run_stage(directory, custom_hooks=[*custom_hooks, dict(type="InterruptHook", iteration=iteration)], **options)
    return run_stage(directory, custom_hooks=list(custom_hooks), resume=True, **options)


def assert_equal_weights(model, expected):
    expected_state = expected.state_dict() if isinstance(expected, torch.nn.Module) else expected
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)


def select_best(rule):
    return dict(default_hooks__checkpoint__save_best="test/bias", default_hooks__checkpoint__rule=rule)


def test_validation_loader_workers_and_resuming_do_not_change_the_weights(tmp_path):
    expected = run_stage(tmp_path / "plain").model
    resumed = interrupt_and_resume(tmp_path / "resumed", 5, validation=True, train_dataloader__num_workers=1)
    assert_equal_weights(resumed.model, expected)
    assert resumed.best_checkpoint is None
    assert sorted(path.name for path in (tmp_path / "resumed").glob("*.pth")) == ["iter_6.pth", "iter_8.pth"]


@pytest.mark.parametrize("hooks", [[], [EMA_HOOK]])
@pytest.mark.parametrize(("rule", "iteration"), [("greater", 4), ("less", 8)])
def test_save_best_ends_with_the_best_weights_after_resuming(tmp_path, rule, iteration, hooks):
    options = dict(train_cfg__val_begin=3, default_hooks__checkpoint__max_keep_ckpts=-1, **select_best(rule))
    runner = interrupt_and_resume(tmp_path, 4, hooks, validation=True, **options)
    assert read_checkpoint(runner.best_checkpoint)["meta"]["iter"] == iteration
    assert_equal_weights(runner.model, read_stored_model(runner.best_checkpoint).state)
    assert_equal_weights(runner.model, read_stored_model(tmp_path / f"iter_{iteration}.pth").state)


def test_save_best_does_not_overwrite_a_foreign_file(tmp_path):
    (tmp_path / "best_checkpoint.pth").write_text("mine")
    with pytest.raises(FsdetError, match="best_checkpoint"):
        run_stage(tmp_path, validation=True, **select_best("less"))


def test_ema_weights_are_the_result_and_resume_exactly(tmp_path):
    options = dict(default_hooks__checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=-1))
    run_stage(tmp_path / "plain", **options)
    weights = [read_stored_model(tmp_path / f"plain/iter_{n}.pth").state["linear.weight"] for n in range(1, 9)]
    expected = weights[0]
    for weight in weights[1:]:
        expected = expected.lerp(weight, 0.25)
    runner = interrupt_and_resume(tmp_path / "ema", 5, [EMA_HOOK], validation=True)
    assert torch.equal(runner.model.linear.weight, expected)


def test_early_stopping_counts_across_resuming_and_stays_stopped(tmp_path):
    hook = dict(type="EarlyStoppingHook", monitor="test/bias", rule="greater", min_delta=0, patience=2)
    assert interrupt_and_resume(tmp_path, 5, [hook], validation=True).iter == 6
    assert run_stage(tmp_path, validation=True, custom_hooks=[hook], resume=True).iter == 6


def test_tensorboard_receives_each_stages_scalars(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    visualizer = dict(name="visualizer", vis_backends=[dict(type="TensorboardVisBackend")])
    for directory in (tmp_path / "first", tmp_path / "second"):
        run_stage(directory, validation=True, visualizer=visualizer, train_cfg__dynamic_intervals=[(3, 5)])
        (log_directory,) = directory.glob("*/vis_data")
        events = EventAccumulator(str(log_directory)).Reload()
        assert [event.step for event in events.Scalars("loss")] == [4, 8]
        assert [event.step for event in events.Scalars("test/bias")] == [2, 5, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(custom_hooks=[dict(type="CheckpointHook")]), "default_hooks.checkpoint"),
        (dict(custom_hooks=[dict(type="EarlyStoppingHook", monitor="loss")]), "needs validation"),
        (dict(custom_hooks=[dict(type="EMAHook", begin_epoch=2)]), "begin_iter"),
        (dict(default_hooks__checkpoint__by_epoch=True), "by_epoch=True"),
        (dict(default_hooks__checkpoint__out_dir="elsewhere"), "out_dir"),
        (dict(validation=True, default_hooks__checkpoint__save_best="mAP"), "Available: test/bias"),
        (dict(validation=True, default_hooks__checkpoint__save_best="auto"), "rule"),
        (dict(val_cfg={}), "val_dataloader and val_evaluator"),
        (dict(optim_wrapper__type="AmpOptimWrapper"), "precision"),
        (dict(param_scheduler=dict(type="StepLR", step_size=1, by_epoch=True)), "no epochs"),
        (dict(train_cfg=dict(type="EpochBasedTrainLoop", max_epochs=1)), "UpdateLoop"),
    ],
)
def test_an_unsupported_setting_is_rejected_with_a_reason(tmp_path, options, message):
    with pytest.raises(FsdetError, match=message):
        run_stage(tmp_path, **options)


def test_a_stock_optim_wrapper_clips_like_max_norm(tmp_path):
    wrapper = dict(type="OptimWrapper", clip_grad=dict(max_norm=1.0), optimizer=dict(type="MuonAdam", lr=0.02))
    assert_equal_weights(run_stage(tmp_path / "stock", optim_wrapper=wrapper).model, run_stage(tmp_path).model)


def test_fp16_training_lowers_the_loss_scale_and_resumes_exactly(tmp_path):
    def run_in_fp16(directory, **options):
        return run_stage(directory, model=Regressor(torch.float16), precision="fp16", **options)

    uninterrupted = run_in_fp16(tmp_path / "uninterrupted")
    assert uninterrupted.optim_wrapper.optimizer.precision == "fp16"
    assert uninterrupted.optim_wrapper.scaler.get_scale() < 2**16
    assert (uninterrupted.model.linear.bias < 0).all()
    with pytest.raises(KeyboardInterrupt):
        run_in_fp16(tmp_path, custom_hooks=[dict(type="InterruptHook", iteration=5)])
    assert_equal_weights(run_in_fp16(tmp_path, resume=True).model, uninterrupted.model)


def test_an_update_synchronizes_once_and_uploads_without_blocking(tmp_path):
    with simulate_cuda():
        cfg = build_config(tmp_path, train_cfg__max_iters=4, default_hooks__checkpoint=None)
        runner = StageRunner(cfg, INFO, lambda _: None, lambda _: None, training=True)
        with closing(runner), count_host_syncs() as syncs:
            runner.train()
    assert runner.train_dataloader.pin_memory
    assert syncs.total == 4, syncs
    assert not syncs.uploads


def test_train_module_trains_in_place_and_leaves_no_files_or_log(tmp_path, capsys):
    expected = run_stage(tmp_path / "stage").model
    stage = build_config(tmp_path / "module", model=None, train_dataloader__dataset=None, default_hooks={})
    model = Regressor().eval()
    steps = []
    capsys.readouterr()
    train_module(stage, model, NoisyDataset(), lambda: steps.append(None))
    assert_equal_weights(model, expected)
    assert len(steps) == 8
    assert not model.training
    assert not (tmp_path / "module").exists()
    assert capsys.readouterr().out == ""
