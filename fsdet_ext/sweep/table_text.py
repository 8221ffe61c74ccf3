"""What the tables of every kind of sweep have in common."""

from collections.abc import Mapping

from fsdet_ext.visualization.tables import Table


def format_mean(mean: float, spread: float | None, draw_count: int, seed_count: int) -> str:
    """State `draw_count` if the mean covers fewer than the grid's `seed_count` seeds."""
    spread_text = "" if spread is None else f" ± {spread:.1f}"
    count_text = f" (n={draw_count})" if draw_count < seed_count else ""
    return f"{mean:.1f}{spread_text}{count_text}"


def build_unfinished_table(unfinished: Mapping[str, str | None]) -> Table:
    rows = [[name, error or "Not run yet."] for name, error in unfinished.items()]
    return Table("Experiments that are missing from these means.", ["Experiment", "Reason"], rows)
