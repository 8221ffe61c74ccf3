"""The exception for user errors, and helpers for its messages."""

from collections.abc import Collection


class FsdetError(Exception):
    """Bad input or a broken environment. The message names the cause and the fix; the CLI prints no traceback."""


def validate_choice[T](description: str, value: T, choices: Collection[T]) -> T:
    """Return `value` if it is one of `choices`. Otherwise raise an FsdetError that lists them."""
    if value not in choices:
        raise FsdetError(f"Unknown {description} {value!r}. Choose from: {', '.join(map(str, choices))}.")
    return value


def format_list(items: Collection[object], max_count: int = 5) -> str:
    """Join the first `max_count` items for a message, and count the rest."""
    text = ", ".join(map(str, list(items)[:max_count]))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count} more"
