"""Expands a config and a grid into jobs, each with a config that needs no flags."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fsdet_ext.datasets.domains import Domain, DomainExperiment, Shot
from fsdet_ext.engine.config import apply_options, copy_config, format_config, parse_options
from fsdet_ext.engine.task import BenchmarkTask
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.outputs.configs import read_generated_config
from fsdet_ext.protocols import AnyExperiment
from fsdet_ext.sweep.equivalence import are_configs_equivalent
from fsdet_ext.sweep.jobs import Job

log = logging.getLogger(__name__)

type Variants = Mapping[str, Mapping[str, Any]]  # each variant's options, by dotted key

_VARIANT_NAME = re.compile(r"[\w+][\w+.-]{0,79}")  # a portable directory name


def resolve_variants(cfg: Config, requested: list[list[str]]) -> dict[str, dict[str, Any]]:
    """Return each variant's options. `--variant` adds to the options of the config's variant of the same name."""
    configured = cfg.to_dict().get("variants") or {}
    variants = {} if requested else configured or {"default": {}}
    for name, *pairs in requested:
        if name.casefold() in map(str.casefold, variants):
            raise FsdetError(f"The variant {name!r} is named twice.")
        if configured and not pairs:
            validate_choice("variant", name, configured)
        variants[name] = {**configured.get(name, {}), **parse_options(pairs)}
    for name, options in variants.items():
        if not _VARIANT_NAME.fullmatch(name):
            raise FsdetError(
                f"{name!r} cannot name a directory. Use --variant NAME KEY=VALUE, with letters, digits, + - . _"
            )
        if any(f"few_shot.{key}" in options for key in ("split", "shot", "support_seed")):
            raise FsdetError(
                "Splits, shots and seeds come from --splits, --shots and --support-seeds, not from a variant."
            )
    return variants


def plan_benchmark_jobs(
    task: BenchmarkTask[Any],
    cfg: Config,
    variants: Variants,
    directory: Path,
    *,
    splits: Sequence[int] | None,
    shots: Sequence[Shot] | None,
    seeds: Sequence[int] | None,
) -> list[Job[AnyExperiment]]:
    """Plan the jobs of a few-shot config. An axis that is None has the config's value.

    Splits alternate, so that concurrent experiments train different base stages instead of waiting for one.
    """
    defaults = task.read_experiment(cfg)
    if splits and "split" not in cfg.few_shot:
        raise FsdetError(f"--splits does not apply to {task.description}.")
    if "shared_stages" in cfg:
        cfg.shared_stages = str(directory / ".trained")
    variant_configs = {name: _build_variant_config(cfg, options) for name, options in variants.items()}
    for variant in variant_configs.values():
        task.normalize_config(variant)
        for key in filter(variant.few_shot.get, ("data_root", "test_root")):
            variant.few_shot[key] = str(Path(variant.few_shot[key]).expanduser().resolve())
    grid = product(
        dict.fromkeys(seeds or [defaults.support_seed]),
        dict.fromkeys(shots or [defaults.shot]),
        variant_configs.items(),
        dict.fromkeys(splits or [defaults.split]),
    )
    jobs = []
    for seed, shot, (name, variant), split in grid:
        variant.few_shot.update(shot=shot, support_seed=seed)
        if "split" in variant.few_shot:
            variant.few_shot.split = split
        jobs.append(_build_job(task, name, task.read_experiment(variant), variant, directory))
    return jobs


def plan_domain_jobs(
    cfg: Config, variants: Variants, directory: Path, experiments: Sequence[DomainExperiment]
) -> list[Job[DomainExperiment]]:
    """Plan the jobs of a `fit` config.

    Shots that count boxes leave other objects unlabeled, so they set `own_data.partial_labels` unless an option does.
    """
    domains = {root: Domain(Path(root)) for root in dict.fromkeys(experiment.root for experiment in experiments)}
    resolved = dict.fromkeys(domains[experiment.root].resolve_experiment(experiment) for experiment in experiments)
    variant_configs = {name: _build_variant_config(cfg, options) for name, options in variants.items()}
    for variant in variant_configs.values():
        for key in filter(variant.own_data.get, ("images", "negatives")):
            raise FsdetError(f"own_data.{key} would have no effect: --datasets names the data. Remove it.")
    jobs = []
    for experiment, (name, variant) in product(resolved, variant_configs.items()):
        job_config = copy_config(variant)
        job_config.own_data.data = experiment.root
        job_config.domain = asdict(experiment)
        if experiment.shot_unit == "boxes" and "own_data.partial_labels" not in variants[name]:
            job_config.own_data.partial_labels = True
        jobs.append(_build_job(None, name, experiment, job_config, directory))
    return jobs


def check_domain_data(jobs: Sequence[Job[DomainExperiment]]) -> None:
    """Raise if the support or test set of any job is unusable, and log the reader's notes on each data set."""
    experiments = dict.fromkeys(job.experiment for job in jobs)
    for root in dict.fromkeys(experiment.root for experiment in experiments):
        domain = Domain(Path(root))
        for experiment in experiments:
            if experiment.root == root:
                domain.split_images(experiment)
        for note in dict.fromkeys(domain.notes):
            log.info("%s: %s", root, note)


def _build_variant_config(cfg: Config, options: Mapping[str, Any]) -> Config:
    variant = copy_config(cfg)
    variant.pop("variants", None)
    apply_options(variant, copy.deepcopy(options))
    return variant


def _build_job[E: AnyExperiment | DomainExperiment](
    task: BenchmarkTask[Any] | None, variant_name: str, experiment: E, cfg: Config, directory: Path
) -> Job[E]:
    """A finished experiment keeps its stored config, if that is equivalent to `cfg`."""
    config_name = f"{Path(cfg.filename).stem}.py"
    job = Job(variant_name, experiment, format_config(cfg), directory / variant_name / experiment.name, config_name)
    if job.metrics_path.is_file() and job.config_path.is_file():
        stored_config = read_generated_config(job.config_path)
        if are_configs_equivalent(task, stored_config, job.config_text):
            return replace(job, config_text=stored_config)
    return job
