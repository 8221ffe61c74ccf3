"""Published results, and how their data and protocol differ from a sweep's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

Protocol = Mapping[str, object]  # the `protocol` block of a metrics.json


class PublishedRow(TypedDict):
    method: str
    split1: dict[str, float]  # novel AP50 by shot count
    mean: float
    differs: list[str]


class _VocResult(NamedTuple):
    method: str
    protocol: str | None  # None if the source does not state it
    split1_ap50_by_shot: dict[int, float]
    mean_ap50: float  # over the 3 splits and 5 shot counts


_VOC_RESULTS = (
    _VocResult("TFA (Wang et al., 2020), mean over seeds", "generalized", {1: 25.3, 5: 47.9, 10: 52.8}, 34.7),
    _VocResult("DeFRCN (Qiao et al., 2021), seeds 0 to 9", "generalized", {1: 40.2, 5: 63.6, 10: 66.5}, 49.4),
    _VocResult("DeFRCN, seed 0 alone", "novel", {1: 53.6, 5: 64.1, 10: 60.8}, 51.9),
    _VocResult("DE-ViT-S, as quoted by FSOD-VFM", None, {1: 47.5, 5: 68.5, 10: 67.3}, 56.7),
    _VocResult("DE-ViT-B, as quoted by FSOD-VFM", None, {1: 56.9, 5: 73.9, 10: 72.8}, 61.4),
    _VocResult("FSOD-VFM (2026), with a different draw and scorer", None, {1: 77.5, 5: 85.8, 10: 85.8}, 77.5),
)
_FULL_VOC = {"train_sets": ["2007/trainval", "2012/trainval"], "test_set": "2007/test", "test_pictures": 4952}


def build_published_rows(sweep_protocols: Sequence[Protocol]) -> list[PublishedRow]:
    """Return the published results to compare with a sweep. There are none except for VOC."""
    if not sweep_protocols or any(protocol["dataset"] != "voc" for protocol in sweep_protocols):
        return []
    return [
        PublishedRow(
            method=result.method,
            split1={str(shot): ap50 for shot, ap50 in result.split1_ap50_by_shot.items()},
            mean=result.mean_ap50,
            differs=_list_differences(result, sweep_protocols),
        )
        for result in _VOC_RESULTS
    ]


def _list_differences(result: _VocResult, sweep_protocols: Sequence[Protocol]) -> list[str]:
    protocol_description = f"other protocol ({result.protocol})" if result.protocol else "protocol not confirmed"
    published_settings: dict[str, Protocol] = {
        "other data (the full benchmark)": _FULL_VOC,
        protocol_description: {"protocol": result.protocol},
        "other shots": {"shot_source": "published lists"},
        "other metric (11-point AP)": {"metric": "voc07"},
    }
    return [
        description
        for description, settings in published_settings.items()
        if any(protocol[key] != value for protocol in sweep_protocols for key, value in settings.items())
    ]
