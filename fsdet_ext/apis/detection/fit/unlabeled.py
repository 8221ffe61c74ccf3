"""The images of `fsdet fit --unlabeled`, as samples without boxes."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.datasets.media.frame_source import FrameSource
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import hash_file
from fsdet_ext.structures import tiling

TILES_PER_IMAGE = 2


def open_source(paths: str | Sequence[str]) -> FrameSource:
    """`paths` name images, videos and directories of those."""
    paths = [paths] if isinstance(paths, str) else paths
    source = FrameSource(list(map(Path, paths)), None, None)
    if not source.files:
        raise FsdetError(f"The unlabeled data, {format_list(paths, 3)}, holds no image or video.")
    return source


def read_windows(
    source: FrameSource, max_count: int, tile_size: int, labeled_sources: Collection[str]
) -> Iterator[Sample]:
    """Yield up to `max_count` frames, or a few random tiles of each. A labeled image is skipped: it may be held out."""
    rng = np.random.default_rng(0)
    for index, frame in enumerate(source.read_evenly(max_count)):
        if not frame.index and hash_file(frame.path) in labeled_sources:
            continue
        windows = tiling.plan_windows(frame.image.size, tile_size)
        for window_index in rng.permutation(len(windows))[:TILES_PER_IMAGE]:
            yield Sample(frame.image.crop(windows[window_index].box), (), f"unlabeled {index}")
