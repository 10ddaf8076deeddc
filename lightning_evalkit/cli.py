"""The `lightning-evalkit` command: show a saved report, or compare two."""

import argparse
import io
import sys
from collections.abc import Sequence

from lightning_evalkit.report import Report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-evalkit", description="Show or compare saved reports.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print a report")
    show.add_argument("report", help="a JSON report, as a path or an fsspec URL")
    show.add_argument("--html", metavar="PATH", help="also write the interactive view to this file")
    versus = commands.add_parser("compare", help="test whether B differs from A; both need saved predictions")
    versus.add_argument("a", metavar="A")
    versus.add_argument("b", metavar="B")
    versus.add_argument("--metrics", nargs="+", metavar="NAME", help="default: those that both reports have")
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name must not fail on a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments.command == "show":
            report = Report.load(arguments.report)
            print(report)
            if arguments.html:
                report.save_html(arguments.html)
        else:
            # Only comparing needs torch.
            from lightning_evalkit.analysis.comparison import compare

            print(compare(Report.load(arguments.a), Report.load(arguments.b), arguments.metrics))
    except (ValueError, OSError, ImportError) as error:
        print(f"lightning-evalkit: {error}", file=sys.stderr)
        return 1
    return 0
