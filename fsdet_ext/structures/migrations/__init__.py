"""Maps the component, argument and tensor names of earlier releases to the current ones, on reading.

Each submodule covers one family of components. Its functions leave current names unchanged.
"""

from collections.abc import Mapping
from typing import Any, cast

from fsdet_ext.structures.metadata import ModelMetadata
from fsdet_ext.structures.migrations import classifier, prototype_detector, runtime


def migrate_settings(settings: Any) -> Any:
    """Return nested config `settings` with every block that has a `type` migrated, innermost first."""
    if isinstance(settings, list | tuple):
        return type(settings)(map(migrate_settings, settings))
    if not isinstance(settings, Mapping):
        return settings
    block = {key: migrate_settings(value) for key, value in settings.items()}
    if isinstance(block.get("type"), str):
        for family in (classifier, prototype_detector, runtime):
            block = family.migrate_block(block)
    return block


def migrate_state[Value](state: Mapping[str, Value]) -> dict[str, Value]:
    """Return a state dict under the current tensor names."""
    migrated = dict(state)
    for family in (classifier, prototype_detector):
        migrated = {family.migrate_tensor_name(name): value for name, value in migrated.items()}
    return migrated


def migrate_metadata(metadata: Mapping[str, Any]) -> ModelMetadata:
    migrated = {key: migrate_settings(metadata[key]) for key in ("model", "pipeline") if key in metadata}
    if "pipeline" in migrated:
        migrated["pipeline"] = prototype_detector.migrate_pipeline(migrated["pipeline"], migrated["model"])
    return cast(ModelMetadata, {**metadata, **migrated})
