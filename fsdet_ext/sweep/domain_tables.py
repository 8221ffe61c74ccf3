"""The tables and the plot of a cross-domain sweep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from fsdet_ext.evaluation.error_breakdown import ERROR_TYPES
from fsdet_ext.sweep.domain_summary import AP_NAMES, DomainResults, MeanRecord, Statistic
from fsdet_ext.sweep.table_text import build_unfinished_table, format_mean
from fsdet_ext.visualization.plots import plot_curves
from fsdet_ext.visualization.scores import format_percent
from fsdet_ext.visualization.tables import Table

_MEAN_LABEL = "Mean"
_MILLISECONDS_PER_SECOND = 1000


def build_domain_tables(results: DomainResults) -> Iterator[Table]:
    if results["means"]:
        yield _build_score_table(results)
        yield _build_error_table(results)
        yield _build_fit_table(results)
        if results["estimate_agreement"]:
            yield _build_agreement_table(results)
        yield _build_protocol_table(results)
    if results["unfinished"]:
        yield build_unfinished_table(results["unfinished"])


def plot_domain_results(path: Path, results: DomainResults) -> None:
    """Draw a panel per variant. The axis has no position for `--shots all`."""
    panels: dict[str, dict[str, list[tuple[int, float, float]]]] = {name: {} for name in results["grid"]["variant"]}
    for mean in results["means"]:
        statistic = mean["values"]["AP"]
        if statistic and mean["shot"] != "all":
            curve = panels[mean["variant"]].setdefault(mean["dataset"] or _MEAN_LABEL, [])
            curve.append((mean["shot"], statistic["mean"], statistic["std"] or 0))
    plot_curves(path, panels, "Shots", "AP", _describe_sweep(results))


def _build_mean_table(
    results: DomainResults, caption: str, header: Sequence[str], format_row: Callable[[MeanRecord], Iterable[str]]
) -> Table:
    """Return a table with a row per shot count, variant and data set. A single variant has no column."""
    has_variants = len(results["grid"]["variant"]) > 1
    rows = []
    for mean in results["means"]:
        variant = [mean["variant"]] if has_variants else []
        rows.append([str(mean["shot"]), *variant, mean["dataset"] or _MEAN_LABEL, *format_row(mean)])
    return Table(caption, ["Shots", *(["Variant"] if has_variants else []), "Data set", *header], rows)


def _build_score_table(results: DomainResults) -> Table:
    def format_row(mean: MeanRecord) -> Iterator[str]:
        seed_count = 1 if mean["shot"] == "all" else len(results["grid"]["support_seed"])
        for name in AP_NAMES:
            value = mean["values"][name]
            yield format_mean(value["mean"], value["std"], value["draws"], seed_count) if value else "n/a"

    return _build_mean_table(results, f"COCO's AP. {_describe_sweep(results)}", AP_NAMES, format_row)


def _build_error_table(results: DomainResults) -> Table:
    caption = (
        "AP50 lost to each type of error, by TIDE (Bolya et al., 2020): the gain from correcting that type alone. "
        "Loc: localization; Cls: class confusion; Both: the two at once; Dupe: duplicates; Bkg: background; "
        "Miss: missed objects."
    )
    header = list(ERROR_TYPES.values())
    return _build_mean_table(
        results, caption, header, lambda mean: (_format_statistic(mean["values"][name]) for name in ERROR_TYPES)
    )


def _build_fit_table(results: DomainResults) -> Table:
    def format_row(mean: MeanRecord) -> list[str]:
        values = mean["values"]
        return [
            *(_format_statistic(values[name]) for name in ("estimate", "AP50", "fit_seconds")),
            _format_statistic(values["seconds_per_image"], _MILLISECONDS_PER_SECOND),
        ]

    caption = "The AP50 that fit estimates from the support set, and wall times. Prediction includes image decoding."
    return _build_mean_table(results, caption, ["Estimate", "Test AP50", "Fit (s)", "Predict (ms/image)"], format_row)


def _build_agreement_table(results: DomainResults) -> Table:
    rows = [
        [
            str(row["shot"]),
            row["variant"],
            f"{row['mean_error']:+.1f}",
            f"{row['mean_absolute_error']:.1f}",
            "n/a" if row["correlation"] is None else f"{row['correlation']:.2f}",
            f"{row['within_interval']} of {row['experiments']}",
        ]
        for row in results["estimate_agreement"]
    ]
    header = ["Shots", "Variant", "Mean error", "Mean absolute error", "Pearson's r", "In the 95% interval"]
    return Table("The estimate against the test AP50, over experiments. A positive error is optimistic.", header, rows)


def _build_protocol_table(results: DomainResults) -> Table:
    rows = []
    for shot in results["grid"]["shot"]:
        for dataset in results["grid"]["dataset"]:
            records = [item for item in results["experiments"] if (item["shot"], item["dataset"]) == (shot, dataset)]
            if not records:
                continue
            protocols = [record["protocol"] for record in records]
            support = protocols[0]["shot_source"]
            if shot != "all":
                support += f", counting {protocols[0]['shot_unit']}"
            test_set = protocols[0]["test_set"]
            if unscored_classes := sorted({name for record in records for name in record["unscored_classes"]}):
                test_set += f", without the classes {', '.join(unscored_classes)}"
            counts = (
                _format_range([protocol[key] for protocol in protocols])
                for key in ("support_images", "unlabeled_images", "test_images")
            )
            rows.append([str(shot), dataset, support, test_set, *counts])
    header = ["Shots", "Data set", "Support set", "Test set", "Labeled", "Unlabeled", "Test"]
    return Table("The source of the support and test sets, and the numbers of images.", header, rows)


def _format_statistic(statistic: Statistic | None, scale: float = 1) -> str:
    return format_percent(scale * statistic["mean"] if statistic else None)


def _format_range(counts: Sequence[int]) -> str:
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def _describe_sweep(results: DomainResults) -> str:
    protocols = [record["protocol"] for record in results["experiments"]]
    sources = dict.fromkeys(protocol["shot_source"] for protocol in protocols)
    test_sets = dict.fromkeys(protocol["test_set"] for protocol in protocols)
    description = f"{results['config']}, no base classes."
    if protocols:
        description += f" Support: {', '.join(sources)}. Test: {', '.join(test_sets)}."
    if any(protocol["unlabeled_images"] for protocol in protocols):
        description += " The other training images are unlabeled data."
    if seeds := results["grid"]["support_seed"]:
        statistic = "Mean ± standard deviation over support seeds" if len(seeds) > 1 else "Support seed"
        description += f" {statistic} {', '.join(map(str, seeds))}."
    return description
