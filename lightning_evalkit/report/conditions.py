"""The reports of several loaders, side by side."""

from lightning_evalkit.report.report import Report
from lightning_evalkit.report.text import number, table


class Conditions(dict[str, Report]):
    """Loader name -> report. Prints as one table, with each loader's drop from the first."""

    def drop(self, loader: str, metric: str) -> float:
        """How much worse `loader` is than the first loader; negative where it is better."""
        first = next(iter(self.values()))
        change = float(self[loader][metric] - first[metric])
        return -change if first.results[metric].higher_is_better else change

    def __repr__(self) -> str:
        if not self:
            return "no reports"
        first = next(iter(self.values()))
        metrics = [name for name, result in first.results.items() if result.value is not None]
        rows = [["loader", "samples"] + [title for name in metrics for title in (name, "drop")]]
        for loader, report in self.items():
            row = [loader, f"{report.num_samples:,}"]
            for name in metrics:
                compared = name in report and report is not first
                row += [number(report.get(name)), number(self.drop(loader, name)) if compared else ""]
            rows.append(row)
        return table(rows)
