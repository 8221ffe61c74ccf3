"""Aggregates the experiments' `metrics.json` files into means over support seeds, with confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, TypedDict

from scipy.stats import t as student_t

from fsdet_ext.files import read_json
from fsdet_ext.protocols import AnyExperiment, Experiment
from fsdet_ext.sweep.jobs import Job
from fsdet_ext.sweep.published import PublishedRow, build_published_rows

FORMAT = "fsdet_ext.sweep"
VERSION = 1
ALL = "all"  # as a split or a shot count: the mean over the sweep's values

_GRID_AXES = ("split", "shot", "support_seed")
_CLASS_GROUPS = ("novel", "base", "overall")
_PROTOCOL_KEYS = (
    "dataset",
    "protocol",
    "train_sets",
    "test_set",
    "test_pictures",
    "metric",
    "shot_source",
    "way",
    "episodes",
)

Grid = dict[str, list[int]]  # the values of each of _GRID_AXES
ScoreRecord = dict[str, Any]  # a variant, a label, a point of the grid, and the metrics of each class group


class MeanEstimate(TypedDict):
    mean: float
    ci95: float | None  # the half-width of the 95% confidence interval
    draws: int  # the number of support seeds


class SweepResults(TypedDict):
    """The content of `results.json`."""

    format: str
    format_version: int
    config: str
    grid: Grid
    protocols: list[dict[str, Any]]
    environments: list[dict[str, Any]]
    means: list[ScoreRecord]  # each metric is a MeanEstimate
    cells: list[ScoreRecord]  # the scores of each experiment
    unfinished: dict[str, str | None]  # the error of each experiment without a result; None if it has not run
    published: list[PublishedRow]


def estimate_mean(values: Sequence[float]) -> MeanEstimate:
    """Return the mean with its interval by Student's t. A single value has no interval."""
    count = len(values)
    half_width = float(student_t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count) if count > 1 else None
    return MeanEstimate(mean=fmean(values), ci95=half_width, draws=count)


def summarize_results(config_name: str, jobs: Sequence[Job[AnyExperiment]], errors: Mapping[str, str]) -> SweepResults:
    """`errors` holds the error message of each failed job, by job name."""
    metrics_by_name = read_finished_metrics(jobs)
    finished_jobs = [job for job in jobs if job.name in metrics_by_name]
    records = [record for job in finished_jobs for record in _list_score_records(job, metrics_by_name[job.name])]
    grid = {axis: sorted({getattr(job.experiment, axis) for job in jobs}) for axis in _GRID_AXES}
    protocols = _deduplicate(
        [
            {key: value for key, value in metrics["protocol"].items() if key in _PROTOCOL_KEYS}
            for metrics in metrics_by_name.values()
        ]
    )
    variants = list(dict.fromkeys(job.variant for job in jobs))
    return SweepResults(
        format=FORMAT,
        format_version=VERSION,
        config=config_name,
        grid=grid,
        protocols=protocols,
        environments=list_environments(metrics_by_name),
        means=sorted(_compute_means(records, grid), key=lambda mean: variants.index(mean["variant"])),
        cells=records,
        unfinished=list_unfinished(jobs, metrics_by_name, errors),
        published=build_published_rows(protocols) if all(map(_uses_standard_classes, jobs)) else [],
    )


def read_finished_metrics(jobs: Sequence[Job[Any]]) -> dict[str, Any]:
    """Return the content of each finished job's `metrics.json`, by job name."""
    return {job.name: read_json(job.metrics_path) for job in jobs if job.is_finished()}


def list_environments(metrics_by_name: Mapping[str, Any]) -> list[dict[str, Any]]:
    return _deduplicate([metrics["environment"] for metrics in metrics_by_name.values()])


def list_unfinished(
    jobs: Sequence[Job[Any]], metrics_by_name: Mapping[str, Any], errors: Mapping[str, str]
) -> dict[str, str | None]:
    return {job.name: errors.get(job.name) for job in jobs if job.name not in metrics_by_name}


def _uses_standard_classes(job: Job[AnyExperiment]) -> bool:
    experiment = job.experiment
    return isinstance(experiment, Experiment) and not experiment.novel_classes and not experiment.base_classes


def _list_score_records(job: Job[AnyExperiment], metrics: Mapping[str, Any]) -> list[ScoreRecord]:
    """A calibrated detector's test gives two records: without calibration and with it."""
    scores_by_label = {job.variant: metrics}
    if uncalibrated := metrics.get("without_calibration"):
        scores_by_label = {job.variant: uncalibrated, f"{job.variant} + calibration": metrics}
    grid_point = {axis: getattr(job.experiment, axis) for axis in _GRID_AXES}
    return [
        {"variant": job.variant, "label": label, **grid_point, **{group: scores[group] for group in _CLASS_GROUPS}}
        for label, scores in scores_by_label.items()
    ]


def list_with_mean(values: Sequence[int], axis_values: Sequence[int]) -> list[int | str]:
    """Return `values`, followed by ALL if their axis of the grid has several values."""
    return [*values, ALL] if len(axis_values) > 1 else [*values]


def _compute_means(records: Sequence[ScoreRecord], grid: Grid) -> Iterator[ScoreRecord]:
    """A mean over splits or shots is taken within each seed, and only in the seeds that have all its experiments."""
    groups: dict[tuple[str, str, int | str, int | str], dict[int, list[ScoreRecord]]] = {}
    for record in records:
        for split in list_with_mean([record["split"]], grid["split"]):
            for shot in list_with_mean([record["shot"]], grid["shot"]):
                key = (record["variant"], record["label"], split, shot)
                groups.setdefault(key, defaultdict(list))[record["support_seed"]].append(record)
    for (variant, label, split, shot), records_by_seed in groups.items():
        expected_count = (len(grid["split"]) if split == ALL else 1) * (len(grid["shot"]) if shot == ALL else 1)
        draws = [draw for draw in records_by_seed.values() if len(draw) == expected_count]
        if not draws:
            continue
        mean: ScoreRecord = {"variant": variant, "label": label, "split": split, "shot": shot}
        for group in _CLASS_GROUPS:
            metric_names = [name for name in draws[0][0][group] if name != "ci95"]
            mean[group] = {name: _estimate_metric(draws, group, name) for name in metric_names}
        yield mean


def _estimate_metric(draws: Sequence[Sequence[ScoreRecord]], group: str, metric_name: str) -> MeanEstimate | None:
    """`draws` holds the records of each support seed."""
    values_by_draw = [[record[group][metric_name] for record in draw] for draw in draws]
    if any(None in values for values in values_by_draw):
        return None
    estimate = estimate_mean([fmean(values) for values in values_by_draw])
    if len(draws) == len(draws[0]) == 1:  # a classifier's single experiment has the interval of its episodes
        estimate["ci95"] = draws[0][0][group].get("ci95")
    return estimate


def _deduplicate[T](values: Sequence[T]) -> list[T]:
    """Keep the first of equal values, which need not be hashable."""
    return [value for index, value in enumerate(values) if value not in values[:index]]
