"""Run the two-stage few-shot detector on generated scenes, in a few minutes on a CPU."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsdet_ext.bundled import get_configs_directory
from fsdet_ext.cli import run_options, train
from fsdet_ext.cli.device_options import add_device_arguments

_SCENES_DIRECTORY = "scenes"
_SCENES_PER_BASE_CLASS = 70
_SCENES_PER_NOVEL_CLASS = 10
_TEST_SCENE_COUNT = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("demo_output"), metavar="DIR")
    run_options.add_cfg_options(parser)
    add_device_arguments(parser, run_options.BATCH_SIZE_HELP)


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.engine.precision import use_device

    with use_device(args.device):
        _run_demo(args)


def _run_demo(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.detection.benchmark.stages import read_experiment

    directory = args.output.resolve()
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    train_args = parser.parse_args(
        [
            str(get_configs_directory() / "fsod" / "demo.py"),
            f"--data-root={directory / _SCENES_DIRECTORY}",
            f"--work-dir={directory}",
            f"--show-dir={directory / 'pictures'}",
            *(f"--cfg-options={option}" for option in args.cfg_options),
        ]
    )
    train_args.batch_size = args.batch_size
    cfg, _ = run_options.load_config(train_args)
    cfg.cache_dir = cfg.cache_dir or str(directory / "cache")
    experiment = read_experiment(cfg)
    # One class per training scene: in a shot's image, objects of other classes would be trained as background.
    training_classes = experiment.base * _SCENES_PER_BASE_CLASS + experiment.novel * _SCENES_PER_NOVEL_CLASS
    scenes: dict[str, Sequence[Sequence[str]]] = {
        "train": [(name,) for name in training_classes],
        "test": [experiment.base + experiment.novel] * _TEST_SCENE_COUNT,
    }
    print(f"Generating scenes. Base classes: {', '.join(experiment.base)}. Novel: {', '.join(experiment.novel)}.")
    _generate_scenes(directory, scenes)
    train.run_config(cfg, train_args)


def _generate_scenes(directory: Path, scenes: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """Write the scenes to a temporary directory, and move them to `directory` if no file conflicts."""
    from fsdet_ext.data.scenes import write_scenes
    from fsdet_ext.files import create_partial_directory
    from fsdet_ext.outputs import open_output_directory

    generated_paths: dict[Path, Path] = {}

    def is_identical(path: Path) -> bool:  # the scenes are seeded, so release 0.1.0 wrote the same bytes
        return path.read_bytes() == generated_paths[path].read_bytes()

    with (
        open_output_directory(directory, "demo", adopt=is_identical) as output,
        create_partial_directory(directory) as partial_directory,
    ):
        write_scenes(partial_directory / _SCENES_DIRECTORY, scenes)
        for path in filter(Path.is_file, partial_directory.rglob("*")):
            generated_paths[directory / path.relative_to(partial_directory)] = path
        output.claim(path.relative_to(directory).as_posix() for path in generated_paths)
        for destination, source in generated_paths.items():
            output.move(source, destination)
