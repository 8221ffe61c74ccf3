"""The ground truth of a stream's frames."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdet_ext.datasets.media.frame_source import FrameSource
from fsdet_ext.datasets.media.inputs import is_video
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import ImageRecord


class GroundTruth:
    """An image is matched by its path. A video frame is matched to the image whose name ends in its index, from 0."""

    def __init__(self, records: Sequence[ImageRecord], source: FrameSource) -> None:
        records_by_path = {Path(record.path).resolve(): record for record in records}
        self._records: dict[tuple[str, int | None], ImageRecord | None] = {
            (key, None): records_by_path.get(path.resolve()) for key, path in source.files.items()
        }
        video_keys = [key for key, path in source.files.items() if is_video(path)]
        if len(video_keys) > 1:
            raise FsdetError("--labels supports only one input video.")
        for key in video_keys:
            for path, record in records_by_path.items():
                match = re.search(r"\d+$", path.stem)
                if match and self._records.setdefault((key, int(match[0])), record) is not record:
                    raise FsdetError(f"--labels has two images for frame {int(match[0])}; one is {path}.")
        if not any(self._records.values()):
            raise FsdetError(
                "--labels describes none of these images. For a video, each file name must end in its frame index."
            )

    def get_record(self, frame_record: Mapping[str, Any]) -> ImageRecord | None:
        return self._records.get((frame_record["key"], frame_record.get("frame")))
