"""What the callback keeps from one call of `fit`, `validate` or `test` to the next."""

from dataclasses import dataclass, field

from lightning_evalkit.lightning.tuned_thresholds import TunedThresholds
from lightning_evalkit.report import Conditions, Report

# A stage with several loaders has `Conditions`, a dict of reports by loader name.
ReportsByStage = dict[str, Report | Conditions]


@dataclass
class LatestResults:
    """Each stage's latest reports, and the thresholds and temperatures that the latest validation found."""

    reports: ReportsByStage = field(default_factory=dict)
    thresholds: TunedThresholds = field(default_factory=TunedThresholds)
