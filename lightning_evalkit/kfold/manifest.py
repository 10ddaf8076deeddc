"""`manifest.json`, which says what a run was started with: its format, and the migrations of older versions."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_evalkit.kfold.run_description import hash_long_values
from lightning_evalkit.kfold.validation import ValidationRule
from lightning_evalkit.report.file_io import write_atomically
from lightning_evalkit.report.json_limits import InvalidJsonError, JsonLimits, read_json

FORMAT = "lightning-evalkit-cross-validation"
VERSION = 2
LIMITS = JsonLimits(max_bytes=16 * 2**20, max_depth=32, max_values=1_000_000)


@dataclass(frozen=True)
class Manifest:
    """The descriptions that `run_description.py` makes of a run, and how the run chooses validation sets."""

    settings: dict[str, Any]
    training: dict[str, Any]
    validation_rule: ValidationRule


def write_manifest(path: str, manifest: Manifest) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "validation_rule": manifest.validation_rule.value,
        "settings": manifest.settings,
        "training": manifest.training,
    }
    write_atomically(path, json.dumps(document, indent=1).encode())


def read_manifest(path: str) -> Manifest | None:
    """The manifest in today's form, or None if there is no file. A damaged or newer one raises ValueError."""
    try:
        document = read_json(path, LIMITS)
    except FileNotFoundError:
        return None
    except InvalidJsonError as error:
        raise _damaged(path, str(error)) from None
    version = _read_version(document, path)
    for section in ("settings", "training"):
        if not isinstance(document.get(section), dict):
            raise _damaged(path, f"it has no valid {section!r}")
    k = document["settings"].get("k")
    if type(k) is not int or k < 2:
        raise _damaged(path, "it has no valid number of folds")
    for old_version in range(version, VERSION):
        document = _MIGRATIONS[old_version](document)
    try:
        validation_rule = ValidationRule(document.get("validation_rule"))
    except ValueError:
        raise _damaged(path, "it has no valid 'validation_rule'") from None
    return Manifest(document["settings"], document["training"], validation_rule)


def _read_version(document: Any, path: str) -> int:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _damaged(path, "it is not a manifest of cross_validate")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(path, "it has no valid format version")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the version {VERSION} that this release reads. "
            "Upgrade lightning-evalkit, or give another log_dir."
        )
    return version


def _damaged(path: str, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Restore it from a copy, or give another log_dir.")


# The keys of the "options" entry that version 1 gave to a metric whose constructor takes `**options`.
_VERSION_1_OPTIONS = {
    "class",
    "task",
    "num_classes",
    "num_labels",
    "threshold",
    "average",
    "ignore_index",
    "zero_division",
    "scores",
    "class_names",
    "class_dim",
}


def _migrate_1_to_2(document: dict[str, Any]) -> dict[str, Any]:
    """Version 2 names the validation rule, hashes long values, and lists only the options that a metric was given."""
    migrated = {**document, "validation_rule": ValidationRule.NEAREST_PART.value}
    for section in ("settings", "training"):
        migrated[section] = hash_long_values(_without_metric_options(document[section]))
    return migrated


def _without_metric_options(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_metric_options(item) for item in value]
    if not isinstance(value, dict):
        return value
    result = {name: _without_metric_options(item) for name, item in value.items()}
    options = result.get("options")
    if isinstance(options, dict) and options.keys() == _VERSION_1_OPTIONS:
        del result["options"]
    return result


# Each takes a document of that version, and returns one of the next version.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_1_to_2}
