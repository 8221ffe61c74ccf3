"""Checks of a data set's image files that do not prevent its use."""

from collections.abc import Sequence
from pathlib import Path

from fsdet_ext.datasets.media.images import count_pages
from fsdet_ext.errors import format_list
from fsdet_ext.files import hash_file


def count_extra_pages(paths: Sequence[Path]) -> int:
    """Return the number of pages or frames after each file's first."""
    return sum(count_pages(path) - 1 for path in paths)


def describe_leaked_images(training_paths: Sequence[Path], held_out_paths: Sequence[Path]) -> str | None:
    """Return a warning if training images are byte-identical copies of held-out images."""
    sizes = {path: path.stat().st_size for path in (*training_paths, *held_out_paths)} if held_out_paths else {}
    common_sizes = {sizes[path] for path in held_out_paths} & {sizes.get(path) for path in training_paths}
    held_out = {hash_file(path): path for path in held_out_paths if sizes[path] in common_sizes}
    hashes = {path: hash_file(path) for path in training_paths if sizes.get(path) in common_sizes}
    pairs = [f"{path} = {held_out[key]}" for path, key in hashes.items() if key in held_out]
    if not pairs:
        return None
    return (
        f"{len(pairs)} training images are copies of val or test images, which inflates the scores of `fsdet eval`: "
        f"{format_list(pairs, 3)}. Delete one of each pair."
    )
