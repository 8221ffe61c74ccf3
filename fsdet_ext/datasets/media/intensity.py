"""The mapping from high-bit-depth samples (10 to 32 bits, or floating point) to the 8 bits that a network takes."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.datasets.media.decoding import Samples, open_image
from fsdet_ext.errors import FsdetError

log = logging.getLogger(__name__)

MAX_LEVEL = 255
MAX_MAGNITUDE = 1e30  # larger values are no-data markers, such as float32's minimum

_SENSOR_BIT_DEPTHS = 8, 10, 12, 14, 16
_BULK_PERCENTILES = 1, 99
_HEADROOM = 0.1  # added at each end, as a fraction of the training images' output range
_SAMPLES_PER_IMAGE = 4096
_DECODER_THREADS = 4


@dataclass(frozen=True)
class IntensityMapping:
    """Maps `black` to 0 and `white` to 255 along asinh((value - center) / scale), the same for every channel.

    The curve is nearly linear within `scale` / 2 of `center` and logarithmic beyond, so small regions of extreme
    intensity are neither clipped nor take the contrast from the rest. NaN maps to 0.
    """

    black: float
    white: float
    center: float
    scale: float

    def to_json(self) -> dict[str, float]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raise ValueError unless `value` is a result of `to_json`."""
        names = [field.name for field in fields(cls)]
        if not isinstance(value, Mapping) or set(value) != set(names):
            raise ValueError(f"intensity must have the keys {', '.join(names)}")
        if not all(type(value[name]) in (int, float) for name in names):
            raise ValueError("intensity must hold numbers")
        mapping = cls(*(float(value[name]) for name in names))
        if not (all(map(math.isfinite, astuple(mapping))) and mapping.scale > 0):
            raise ValueError("intensity must hold finite numbers and a positive scale")
        low, high = mapping.get_stretched_range()
        if not 0 < high - low < math.inf:
            raise ValueError("intensity must have black < white")
        return mapping

    def get_stretched_range(self) -> tuple[float, float]:
        """Return the values of the asinh curve at `black` and `white`."""
        return math.asinh((self.black - self.center) / self.scale), math.asinh((self.white - self.center) / self.scale)

    def apply(self, samples: Samples) -> NDArray[np.uint8]:
        levels = _build_lookup_table(self)[samples] if samples.dtype == np.uint16 else self._compute_levels(samples)
        if not levels.any() or levels.min() == MAX_LEVEL:
            _warn_out_of_range_once(self)
        return levels

    def invert(self, levels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return samples that `apply` maps to `levels`."""
        stretched = np.linspace(*self.get_stretched_range(), MAX_LEVEL + 1)
        return (self.center + self.scale * np.sinh(stretched)).astype(np.float32)[levels]

    def _compute_levels(self, samples: Samples) -> NDArray[np.uint8]:
        low, high = self.get_stretched_range()
        clipped = np.fmin(np.fmax(samples, self.black, dtype=np.float64), self.white)  # fmax also replaces NaN
        stretched = np.arcsinh((clipped - self.center) / self.scale, dtype=np.float32)
        return ((stretched - low) * (MAX_LEVEL / (high - low))).round().clip(0, MAX_LEVEL).astype(np.uint8)


@cache
def _build_lookup_table(mapping: IntensityMapping) -> NDArray[np.uint8]:
    return mapping._compute_levels(np.arange(2**16))


@cache
def _warn_out_of_range_once(mapping: IntensityMapping) -> None:
    log.warning(
        "An image is entirely black or white in the model's intensity range, %g to %g. "
        "Check that it has the units and the bit depth of the training images.",
        mapping.black,
        mapping.white,
    )


def scale_by_bit_depth(samples: Samples) -> NDArray[np.uint8]:
    """Without a mapping: scale by the smallest bit depth that holds the image, ignoring hot pixels."""
    values = np.nan_to_num(samples.astype(np.float32), posinf=0).clip(0)
    peak = _find_supported_maximum(values)
    limits = [2**bit_depth - 1 for bit_depth in _SENSOR_BIT_DEPTHS]
    if samples.dtype.kind == "f":
        limits.insert(0, 1)
    white = next((limit for limit in limits if peak <= limit), peak)
    return (values.clip(max=white) * (MAX_LEVEL / white)).round().astype(np.uint8)


@dataclass(frozen=True)
class _ImageStatistics:
    path: Path
    minimum: float
    maximum: float
    is_float: bool
    values: NDArray[np.float64]  # a random subset of the samples


def fit_intensity_mapping(paths: Sequence[Path]) -> IntensityMapping | None:
    """Return the mapping that covers the high-bit-depth images among `paths`, or None if there are none."""
    with ThreadPoolExecutor(_DECODER_THREADS) as executor:
        statistics = [entry for entry in executor.map(_measure_image, paths) if entry]
    if not statistics:
        return None
    _check_units(statistics)
    minimum = min(entry.minimum for entry in statistics)
    maximum = max(entry.maximum for entry in statistics)
    if maximum == minimum:
        maximum += max(1, abs(minimum))
    values = np.concatenate([entry.values for entry in statistics])
    bulk_low, bulk_high = np.percentile(values, _BULK_PERCENTILES) if values.size else (minimum, maximum)
    center = float(bulk_low + bulk_high) / 2
    scale = float(bulk_high - bulk_low) or maximum - minimum
    low, high = IntensityMapping(minimum, maximum, center, scale).get_stretched_range()
    headroom = _HEADROOM * (high - low)
    black = center + scale * math.sinh(low - headroom)
    white = center + scale * math.sinh(high + headroom)
    mapping = IntensityMapping(max(black, 0.0) if minimum >= 0 else black, white, center, scale)
    log.info(
        "Intensity: %g to %g maps to 8 bits (%d of %d images have a higher bit depth)",
        mapping.black,
        mapping.white,
        len(statistics),
        len(paths),
    )
    return mapping


def _measure_image(path: Path) -> _ImageStatistics | None:
    with open_image(path) as decoder:
        samples = decoder.decode_high_bit_depth()
    if samples is None:
        return None
    values = np.atleast_3d(samples)[..., :3].astype(np.result_type(samples.dtype, np.float32))
    values[np.abs(values) > MAX_MAGNITUDE] = np.nan
    if np.isnan(values).all():
        return None
    minimum, maximum = sorted((-_find_supported_maximum(-values), _find_supported_maximum(values)))
    subset = np.random.default_rng(0).choice(values.ravel(), _SAMPLES_PER_IMAGE).astype(np.float64)
    # Padding and saturated regions hold the extreme values, and must not widen the bulk.
    subset = subset[(subset > minimum) & (subset < maximum)]
    return _ImageStatistics(path, minimum, maximum, samples.dtype.kind == "f", subset)


def _check_units(statistics: Sequence[_ImageStatistics]) -> None:
    floats = [entry for entry in statistics if entry.is_float]
    integers = [entry for entry in statistics if not entry.is_float]
    if floats and integers and all(entry.maximum <= 1 for entry in floats):
        raise FsdetError(
            f"{floats[0].path} holds floating-point values up to 1, and {integers[0].path} holds integers up to "
            f"{integers[0].maximum:g}. One intensity mapping cannot serve both. Save all images in the same units."
        )


def _find_supported_maximum(values: Samples) -> float:
    """Return the largest value that two adjacent pixels reach. This ignores hot pixels and keeps one-pixel lines."""
    adjacent_pairs = (
        (values[1:], values[:-1]),
        (values[:, 1:], values[:, :-1]),
        (values[1:, 1:], values[:-1, :-1]),
        (values[1:, :-1], values[:-1, 1:]),
    )
    maximum = max(np.fmax.reduce(np.minimum(*pair), axis=None, initial=-np.inf) for pair in adjacent_pairs)
    return float(maximum if maximum > -np.inf else np.nanmax(values))
