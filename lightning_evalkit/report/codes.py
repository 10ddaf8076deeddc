"""The stable codes of a report's findings and notes. A text can change between releases, and its code cannot."""

# In `Report.finding_codes`: what a report says about the model.
MAJORITY_CLASS = "majority class"
NEVER_PREDICTED = "never predicted"
POOR_CALIBRATION = "poor calibration"
WEAK_SLICE = "weak slice"
MACRO_OF_TWO_CLASSES = "macro of two classes"
# A sentence that this package did not write, such as one that the user added to `Report.findings`.
OTHER_FINDING = "other"

# The keys of `Report.notes`: why a number is undefined, approximate or about a part of the data.
ZERO_DIVISION = "zero division"
ONE_SIDED_CLASS = "one-sided class"
HISTOGRAMS = "folded"
FUNCTION_FAILED = "function failed"
SATURATED = "saturated"
LOOKS_ONE_HOT = "exclusive labels"
NOT_NORMALISED = "unnormalised"
COVERAGE = "coverage"
IDS_DIFFER = "ids"
SLICE_LACKS_CLASS = "slices"
TOO_MANY_SLICES = "too many slices"
GROUP_WITHIN_UNIT = "group within unit"
THRESHOLD_NOT_TUNED = "untuned"
GOAL_NOT_MET = "unmet"
EXTREME_THRESHOLD = "extreme"
STALE_THRESHOLD = "stale threshold"
THRESHOLD_PER_FOLD = "thresholds"
NO_FINITE_FIT = "no finite fit"
APPROXIMATE_FIT = "approximate fit"
TEMPERATURE_NOT_FITTED = "no temperature"
TEMPERATURE_FROM_SAMPLE = "approximate temperature"
TEMPERATURE_PER_FOLD = "temperatures"
POOLED_COUNT_DIFFERS = "pooled"
ABRIDGED = "abridged"


def missing_metric(name: str) -> str:
    """The key of the note about metrics that the data cannot give. `name` is the first of them."""
    return f"no {name}"
