"""The tables and the plot of a sweep over a few-shot config."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdet_ext.sweep.published import PublishedRow
from fsdet_ext.sweep.summary import ALL, MeanEstimate, SweepResults, list_with_mean
from fsdet_ext.sweep.table_text import build_unfinished_table, format_mean
from fsdet_ext.visualization.plots import plot_curves
from fsdet_ext.visualization.tables import Table

_METRIC_DESCRIPTIONS = {"voc07": "VOC's 11-point AP", "voc12": "VOC's all-point AP", "coco": "COCO's AP"}
_PROTOCOL_DESCRIPTIONS = {"novel": "novel-only", "generalized": "generalized"}


def plot_benchmark_results(path: Path, results: SweepResults) -> None:
    metric_name = _list_metrics(results)[0]
    titles = {split: "" if _is_classification(results) else f"Split {split}" for split in results["grid"]["split"]}
    panels: dict[str, dict[str, list[tuple[int, float, float]]]] = {title: {} for title in titles.values()}
    for mean in results["means"]:
        estimate = mean["novel"].get(metric_name)
        if estimate and ALL not in (mean["split"], mean["shot"]):
            curve = panels[titles[mean["split"]]].setdefault(mean["label"], [])
            curve.append((mean["shot"], estimate["mean"], estimate["ci95"] or 0))
    plot_curves(path, panels, "Shots", f"Novel {metric_name}", _describe_sweep(results))


def build_benchmark_tables(results: SweepResults) -> Iterator[Table]:
    """Yield a table per class group and metric, then the missing experiments and the published results."""
    groups = ["novel", "base"]
    if _is_classification(results) and any(mean["base"]["accuracy"] for mean in results["means"]):
        groups.append("overall")
    for group in groups:
        for metric_name in _list_metrics(results):
            if any(mean[group].get(metric_name) for mean in results["means"]):
                yield _build_score_table(results, group, metric_name)
    if results["unfinished"]:
        yield build_unfinished_table(results["unfinished"])
    if results["published"]:
        yield _build_published_table(results["published"])


def _build_score_table(results: SweepResults, group: str, metric_name: str) -> Table:
    grid = results["grid"]
    splits = list_with_mean(grid["split"], grid["split"])
    shots = list_with_mean(grid["shot"], grid["shot"])
    estimates = {
        (mean["label"], mean["split"], mean["shot"]): mean[group].get(metric_name) for mean in results["means"]
    }
    has_split_column = not _is_classification(results)
    rows = []
    for label in dict.fromkeys(mean["label"] for mean in results["means"]):
        for split in splits:
            row = [label, str(split)] if has_split_column else [label]
            row += [_format_estimate(estimates.get((label, split, shot)), len(grid["support_seed"])) for shot in shots]
            rows.append(row)
    header = ["Variant", "Split"] if has_split_column else ["Variant"]
    header += map(_format_heading, shots)
    return Table(f"{group.capitalize()} {metric_name}. {_describe_sweep(results)}", header, rows)


def _build_published_table(published: Sequence[PublishedRow]) -> Table:
    shot_headings = [f"Split 1, {_format_heading(int(shot))}" for shot in published[0]["split1"]]
    header = ["Method", *shot_headings, "Mean of all splits and shots", "Differences from this sweep"]
    rows = []
    for row in published:
        differences = "; ".join(row["differs"]) or "same benchmark"
        rows.append([row["method"], *map(str, row["split1"].values()), str(row["mean"]), differences])
    return Table("Published novel AP50 on VOC. These were not measured here.", header, rows)


def _is_classification(results: SweepResults) -> bool:
    return any(protocol["metric"] == "accuracy" for protocol in results["protocols"])


def _list_metrics(results: SweepResults) -> list[str]:
    if _is_classification(results):
        return ["accuracy"]
    return ["AP", "AP50"] if any(protocol["metric"] == "coco" for protocol in results["protocols"]) else ["AP50"]


def _format_heading(shot: int | str) -> str:
    return "Mean" if shot == ALL else f"{shot} shot{'' if shot == 1 else 's'}"


def _format_estimate(estimate: MeanEstimate | None, seed_count: int) -> str:
    return format_mean(estimate["mean"], estimate["ci95"], estimate["draws"], seed_count) if estimate else "n/a"


def _describe_sweep(results: SweepResults) -> str:
    protocols = " Or: ".join(map(_describe_protocol, results["protocols"]))
    seeds = results["grid"]["support_seed"]
    if len(seeds) > 1:
        statistic = "Mean ± 95% interval over support seeds"
    elif _is_classification(results):
        statistic = "95% interval over the episodes of support seed"
    else:
        statistic = "Support seed"
    return f"{results['config']}: {protocols} {statistic} {', '.join(map(str, seeds))}."


def _describe_protocol(protocol: Mapping[str, Any]) -> str:
    if protocol["metric"] == "accuracy":
        name = protocol["dataset"]
        metric = f"{protocol['episodes']} {protocol['way']}-way episodes"
    else:
        name = protocol["dataset"].upper()
        metric = _METRIC_DESCRIPTIONS[protocol["metric"]]
    return (
        f"{name}, {_PROTOCOL_DESCRIPTIONS[protocol['protocol']]}, {protocol['shot_source']} of shots; "
        f"trained on {' + '.join(protocol['train_sets']) or 'nothing'}; "
        f"{metric} on {protocol['test_set']} ({protocol['test_pictures']} images)."
    )
