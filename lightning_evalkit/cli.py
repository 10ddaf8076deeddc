"""The `lightning-evalkit` command, which shows a saved report or compares two."""

import argparse
import io
import sys
from collections.abc import Sequence

from lightning_evalkit.report import Report


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, or with those of the command line. Returns the exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Printing a class name must not fail on a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"lightning-evalkit: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-evalkit", description="Show or compare saved reports.")
    commands = parser.add_subparsers(dest="command", required=True)

    show = commands.add_parser("show", help="print a report")
    show.add_argument("report", help="a JSON report, as a path or an fsspec URL")
    show.add_argument("--html", metavar="PATH", help="also write the interactive view to this file")
    show.set_defaults(run=_show)

    compare = commands.add_parser("compare", help="test whether B differs from A; both need saved predictions")
    compare.add_argument("a", metavar="A", help="the report of the first model")
    compare.add_argument("b", metavar="B", help="the report of the second model, on the same samples")
    compare.add_argument("--metrics", nargs="+", metavar="NAME", help="default: those that both reports have")
    compare.add_argument("--correction", choices=["holm"], help="correct the p-values for the number of metrics")
    compare.set_defaults(run=_compare)
    return parser


def _show(arguments: argparse.Namespace) -> None:
    report = Report.load(arguments.report)
    print(report)
    if arguments.html:
        report.save_html(arguments.html)


def _compare(arguments: argparse.Namespace) -> None:
    # Imported here because it loads torch, which takes seconds and which `show` does not need.
    from lightning_evalkit.analysis.comparison import compare

    report_a = Report.load(arguments.a)
    report_b = Report.load(arguments.b)
    print(compare(report_a, report_b, arguments.metrics, correction=arguments.correction))
