"""Claiming the work directory and `--show-dir` of `train` and `test`, under the rule of `fsdet_ext.outputs`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mmengine import dist
from mmengine.config import Config
from mmengine.runner import Runner

from fsdet_ext.datasets.media.images import DRAWN_SUFFIX
from fsdet_ext.engine import model_file
from fsdet_ext.engine.custom_imports import list_config_sources
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stages import CONFIG_NAME, is_config_source
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write
from fsdet_ext.outputs import InputFiles, OutputDirectory, open_output_directory
from fsdet_ext.outputs.checkpoint_files import check_checkpoints_replaceable
from fsdet_ext.outputs.configs import check_config_output
from fsdet_ext.outputs.legacy import METRICS_NAME, identify_metrics_owner, read_prefix, read_stored_json

_OWNER = "train"  # also of `test`, which may replace the metrics of the run that it tests
_EXAMPLES_NAME = model_file.get_examples_path(Path(model_file.FILE_NAME)).name
_SHOTS_NAME = "shots.json"
_PLOT_NAMES = ("confusion.png", "tsne.png", "learned_weights.png", "grad_cam.png")
_DRAWING_PATTERN = f"*{DRAWN_SUFFIX}"
_STOCK_CHECKPOINT_PATTERNS = ("epoch_*.pth", "iter_*.pth", "best_*.pth")


class StockRunner(Runner):
    """mmengine's Runner for a config without `few_shot` or `own_data`. Its config dump never replaces the original."""

    @dist.master_only
    def dump_config(self) -> None:
        path = _get_dumped_config_path(self.cfg)
        if not is_config_source(path, self.cfg):
            with atomic_write(path, path.suffix) as partial_path:
                self.cfg.dump(partial_path)


@contextmanager
def claim_work_directory(
    cfg: Config, is_training: bool, show_dir: Path | None = None, inputs: Sequence[Path] = ()
) -> Iterator[None]:
    """Lock `cfg.work_dir` and `show_dir` on rank 0, and raise on every rank if the run would overwrite a foreign file.

    Args:
        is_training: Whether the run writes a model and checkpoints, and not only metrics.
        inputs: Files that the run reads, besides those that `cfg` names.
    """
    with ExitStack() as stack:

        def claim_directories() -> None:
            all_inputs = [*inputs, *list_config_sources(cfg), *_list_named_files(cfg.to_dict())]
            work_directory = Path(cfg.work_dir)
            output = stack.enter_context(open_output_directory(work_directory, _OWNER, all_inputs, adopt=_is_legacy))
            if "own_data" in cfg or "few_shot" in cfg:
                _claim_run_files(output, cfg, is_training, InputFiles(all_inputs))
            else:
                _claim_stock_files(output, cfg, is_training)
            if show_dir:
                if show_dir.resolve() != work_directory.resolve():
                    output = stack.enter_context(open_output_directory(show_dir, _OWNER, all_inputs, adopt=_is_legacy))
                stack.enter_context(_claim_show_files(output, cfg))

        run_on_rank_zero(claim_directories)
        yield


def _claim_run_files(output: OutputDirectory, cfg: Config, is_training: bool, inputs: InputFiles) -> None:
    output.claim([METRICS_NAME])
    if not is_training:
        return
    output.claim([model_file.FILE_NAME, _EXAMPLES_NAME])
    if "few_shot" in cfg and "own_data" not in cfg:
        check_checkpoints_replaceable(output.path, inputs)
        if cfg.default_scope == "mmdet":
            output.claim([_SHOTS_NAME])
    if not is_config_source(output.path / CONFIG_NAME, cfg):
        check_config_output(output.path / CONFIG_NAME)


def _claim_stock_files(output: OutputDirectory, cfg: Config, is_training: bool) -> None:
    """mmengine names, writes and deletes the checkpoints itself, so only `load_from` is protected among them."""
    config_path = _get_dumped_config_path(cfg)
    if not is_config_source(config_path, cfg):
        output.claim([config_path.name])
    if is_training and cfg.get("load_from") and not cfg.get("resume"):
        initial_weights = InputFiles([Path(cfg.load_from)])
        for pattern in _STOCK_CHECKPOINT_PATTERNS:
            for path in output.path.glob(pattern):
                initial_weights.check_output(path)


@contextmanager
def _claim_show_files(output: OutputDirectory, cfg: Config) -> Iterator[None]:
    """After a successful test, deletes the drawings and plots of earlier tests that it did not replace."""
    if cfg.default_scope == "mmdet":
        output.claim(patterns=[_DRAWING_PATTERN])
        earlier_paths = list(output.path.glob(_DRAWING_PATTERN))
    else:
        output.claim(_PLOT_NAMES)
        earlier_paths = [output.path / name for name in _PLOT_NAMES]
    if dist.is_distributed():  # the other ranks do not record their drawings, so old checksums would go stale
        output.remove(earlier_paths)
    yield
    if not dist.is_distributed():
        output.remove(set(earlier_paths).intersection(output.list_recorded()) - output.written_paths)


def _is_legacy(path: Path) -> bool:
    """Return whether `train` or `test` of release 0.1.0 wrote `path`."""
    if path.name == METRICS_NAME:
        return identify_metrics_owner(path) == _OWNER
    if path.name == _SHOTS_NAME:
        return read_stored_json(path, "fsdet_ext.boxes") is not None
    if path.name in (model_file.FILE_NAME, _EXAMPLES_NAME):
        return path.with_name(CONFIG_NAME).is_file() and _is_intact_model_file(path)
    if path.name in _PLOT_NAMES:
        has_other_plots = all(path.with_name(name).is_file() for name in _PLOT_NAMES[:2])
        return has_other_plots and "Matplotlib version" in read_prefix(path)
    if path.name.endswith(DRAWN_SUFFIX):
        return not path.with_name("predictions.json").exists()
    # mmengine keeps an identical copy of the config that it dumps, in each log directory.
    return any(copy.read_bytes() == path.read_bytes() for copy in path.parent.glob("*/vis_data/config.py"))


def _is_intact_model_file(path: Path) -> bool:
    """`path` is the model or its examples, which are here without a manifest if hidden files were not copied."""
    with suppress(FsdetError):
        model = model_file.read_model_file(path.with_name(model_file.FILE_NAME))
        return path.name == model_file.FILE_NAME or bool(model.examples)
    return False


def _get_dumped_config_path(cfg: Config) -> Path:
    return Path(cfg.work_dir, Path(cfg.filename).name)


def _list_named_files(settings: object) -> list[Path]:
    """Return every string in a config as a path, except `resume`, whose checkpoint belongs to the run."""
    if isinstance(settings, Mapping):
        settings = [value for key, value in settings.items() if key != "resume"]
    if isinstance(settings, list | tuple):
        return [path for value in settings for path in _list_named_files(value)]
    return [Path(settings)] if isinstance(settings, str) else []
