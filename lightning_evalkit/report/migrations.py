"""Turns the JSON of an older saved report into the newest version, one version at a time."""

import re
from collections.abc import Callable
from typing import Any

from lightning_evalkit.report import codes

# The findings as version 1 worded them. Class and slice names can hold any words, but never begin a sentence.
_VERSION_1_FINDINGS = {
    codes.MAJORITY_CLASS: r"Accuracy [\d.]+% is no better than the majority class: .*",
    codes.NEVER_PREDICTED: r"(Class|Classes|Label|Labels) .* (occurs but is|occur but are) never predicted\.",
    codes.POOR_CALIBRATION: r"The probabilities are poorly calibrated: .*",
    codes.WEAK_SLICE: r"The slice .* elsewhere\.",
}


def code_of_version_1_finding(sentence: str) -> str:
    """Version 1 stored no codes, so they are recognised from the sentences."""
    for code, pattern in _VERSION_1_FINDINGS.items():
        if re.fullmatch(pattern, sentence, re.DOTALL):
            return code
    return codes.OTHER_FINDING


def _add_finding_codes(report: dict[str, Any]) -> None:
    """From version 1 to 2."""
    report["finding_codes"] = [code_of_version_1_finding(sentence) for sentence in report.get("findings", [])]


# The first function turns version 1 into 2, the next 2 into 3, and so on. Each changes one report's JSON in place.
MIGRATIONS: list[Callable[[dict[str, Any]], None]] = [_add_finding_codes]

VERSION = len(MIGRATIONS) + 1


def migrate(report: dict[str, Any], version: int) -> None:
    """Bring the JSON of a report, and of each of its slices, from `version` to the newest version."""
    for migration in MIGRATIONS[version - 1 :]:
        migration(report)
    for slices in report.get("slices", {}).values():
        for slice_report in slices.values():
            migrate(slice_report, version)
