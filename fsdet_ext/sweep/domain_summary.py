"""Aggregates a cross-domain sweep's experiments into means over support seeds and over data sets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import StatisticsError, correlation, fmean, stdev
from typing import Any, TypedDict

from fsdet_ext.datasets.domains import DomainExperiment, Shot
from fsdet_ext.sweep.jobs import Job
from fsdet_ext.sweep.summary import list_environments, list_unfinished, read_finished_metrics

FORMAT = "fsdet_ext.domain_sweep"
VERSION = 1
AP_NAMES = ("AP", "AP50", "AP75")

_MIN_CORRELATION_COUNT = 3  # two points always lie on a line


class Statistic(TypedDict):
    mean: float
    std: float | None  # the sample standard deviation over the support seeds
    draws: int  # the number of support seeds


class DomainGrid(TypedDict):
    variant: list[str]
    dataset: list[str]
    shot: list[Shot]
    support_seed: list[int]


class ExperimentRecord(TypedDict):
    name: str  # the experiment's directory, relative to the sweep's
    variant: str
    dataset: str
    shot: Shot
    support_seed: int
    values: dict[str, float | None]  # AP_NAMES, the error types, `estimate`, `fit_seconds` and `seconds_per_image`
    estimate_interval: list[float] | None
    unscored_classes: list[str]
    protocol: dict[str, Any]


class MeanRecord(TypedDict):
    variant: str
    dataset: str | None  # None for the mean over the data sets
    shot: Shot
    values: dict[str, Statistic | None]


class EstimateAgreement(TypedDict):
    """How well `fit`'s estimate predicts the test AP50, over the experiments that have an estimate."""

    variant: str
    shot: Shot
    experiments: int
    mean_error: float  # positive if the estimate is too high
    mean_absolute_error: float
    correlation: float | None  # Pearson's
    within_interval: int  # the number of experiments whose test AP50 lies in the estimate's 95% interval


class DomainResults(TypedDict):
    """The content of `results.json`."""

    format: str
    format_version: int
    config: str
    grid: DomainGrid
    datasets: dict[str, str]  # the path of each data set, by name
    environments: list[dict[str, Any]]
    means: list[MeanRecord]
    estimate_agreement: list[EstimateAgreement]
    experiments: list[ExperimentRecord]
    unfinished: dict[str, str | None]


def summarize_domain_results(
    config_name: str, jobs: Sequence[Job[DomainExperiment]], errors: Mapping[str, str]
) -> DomainResults:
    """`errors` holds the error message of each failed job, by job name."""
    metrics_by_name = read_finished_metrics(jobs)
    name_by_root = name_datasets(dict.fromkeys(job.experiment.root for job in jobs))
    records = [
        _build_record(job, name_by_root[job.experiment.root], metrics_by_name[job.name])
        for job in jobs
        if job.name in metrics_by_name
    ]
    shots = {job.experiment.shot for job in jobs}
    grid = DomainGrid(
        variant=list(dict.fromkeys(job.variant for job in jobs)),
        dataset=list(name_by_root.values()),
        shot=sorted(shots, key=lambda shot: float("inf") if shot == "all" else shot),
        support_seed=sorted({job.experiment.support_seed for job in jobs if job.experiment.shot != "all"}),
    )
    means: list[MeanRecord] = []
    agreements = []
    for shot, variant in product(grid["shot"], grid["variant"]):
        group = [record for record in records if (record["shot"], record["variant"]) == (shot, variant)]
        means += _compute_means(group, grid["dataset"])
        if agreement := _compare_estimates(group):
            agreements.append(agreement)
    return DomainResults(
        format=FORMAT,
        format_version=VERSION,
        config=config_name,
        grid=grid,
        datasets={name: root for root, name in name_by_root.items()},
        environments=list_environments(metrics_by_name),
        means=means,
        estimate_agreement=agreements,
        experiments=records,
        unfinished=list_unfinished(jobs, metrics_by_name, errors),
    )


def name_datasets(roots: Collection[str]) -> dict[str, str]:
    """Return, per root, the fewest trailing components of its path that distinguish it from the other roots."""
    names = {}
    for root in roots:
        parts = Path(root).parts
        other_parts = [Path(other).parts for other in roots if other != root]
        length = 1
        while any(other[-length:] == parts[-length:] for other in other_parts):
            length += 1
        names[root] = Path(*parts[-length:]).as_posix()
    return names


def _build_record(job: Job[DomainExperiment], dataset: str, metrics: Mapping[str, Any]) -> ExperimentRecord:
    estimate = metrics["estimate"] or {}
    return ExperimentRecord(
        name=job.name,
        variant=job.variant,
        dataset=dataset,
        shot=job.experiment.shot,
        support_seed=job.experiment.support_seed,
        values={
            **{name: metrics["overall"][name] for name in AP_NAMES},
            **metrics["errors"],
            "estimate": estimate.get("value"),
            "fit_seconds": metrics["fit_seconds"],
            "seconds_per_image": metrics["seconds_per_image"],
        },
        estimate_interval=estimate.get("interval"),
        unscored_classes=metrics["unscored_classes"],
        protocol=metrics["protocol"],
    )


def _compute_means(records: Sequence[ExperimentRecord], datasets: Sequence[str]) -> Iterator[MeanRecord]:
    """`records` share a variant and a shot count. The mean over data sets uses only the seeds that have them all."""
    selections: dict[str | None, Sequence[str]] = {dataset: [dataset] for dataset in datasets}
    if len(datasets) > 1:
        selections[None] = datasets
    for dataset, selection in selections.items():
        records_by_seed = defaultdict(list)
        for record in records:
            if record["dataset"] in selection:
                records_by_seed[record["support_seed"]].append(record)
        if draws := [draw for draw in records_by_seed.values() if len(draw) == len(selection)]:
            values = {name: _compute_statistic(draws, name) for name in records[0]["values"]}
            yield MeanRecord(variant=records[0]["variant"], dataset=dataset, shot=records[0]["shot"], values=values)


def _compute_statistic(draws: Sequence[Sequence[ExperimentRecord]], value_name: str) -> Statistic | None:
    """`draws` holds the records of each support seed. A seed in which a record lacks the value is left out."""
    draw_means = []
    for draw in draws:
        values = [value for record in draw if (value := record["values"][value_name]) is not None]
        if len(values) == len(draw):
            draw_means.append(fmean(values))
    if not draw_means:
        return None
    std = stdev(draw_means) if len(draw_means) > 1 else None
    return Statistic(mean=fmean(draw_means), std=std, draws=len(draw_means))


def _compare_estimates(records: Sequence[ExperimentRecord]) -> EstimateAgreement | None:
    """`records` share a variant and a shot count."""
    estimates = []
    scores = []
    within_interval = 0
    for record in records:
        estimate = record["values"]["estimate"]
        score = record["values"]["AP50"]
        if estimate is not None and score is not None:
            estimates.append(estimate)
            scores.append(score)
            interval = record["estimate_interval"]
            within_interval += interval is not None and interval[0] <= score <= interval[1]
    if not estimates:
        return None
    differences = [estimate - score for estimate, score in zip(estimates, scores, strict=True)]
    return EstimateAgreement(
        variant=records[0]["variant"],
        shot=records[0]["shot"],
        experiments=len(estimates),
        mean_error=fmean(differences),
        mean_absolute_error=fmean(map(abs, differences)),
        correlation=_compute_correlation(estimates, scores),
        within_interval=within_interval,
    )


def _compute_correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    try:
        return correlation(first, second) if len(first) >= _MIN_CORRELATION_COUNT else None
    except StatisticsError:  # one of the inputs is constant
        return None
