"""The `lightning-evalkit` command, which shows, compares and summarizes saved reports."""

import argparse
import glob
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import PurePath

from lightning_evalkit.messages import EvalWarning
from lightning_evalkit.report import Report
from lightning_evalkit.report.file_io import exists, locate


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
    parser = argparse.ArgumentParser(prog="lightning-evalkit", description="Show, compare or summarize saved reports.")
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

    summarize = commands.add_parser(
        "summarize",
        help="make the results table of several models",
        epilog="example: lightning-evalkit summarize --model base base/*.json --model ours ours/*.json --baseline base",
    )
    summarize.add_argument("reports", nargs="*", metavar="REPORT", help="a model with one report, named after its file")
    summarize.add_argument(
        "-m",
        "--model",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "REPORT"),
        help="a model's name, then the report of each seed; repeat it for each model",
    )
    summarize.add_argument("--baseline", metavar="NAME", help="add each model's differences from this one")
    summarize.add_argument("--metrics", nargs="+", metavar="NAME", help="default: all that any report has")
    summarize.add_argument("--intervals", type=float, default=0.95, metavar="LEVEL", help="default: 0.95")
    summarize.add_argument("--correction", choices=["holm"], help="correct the p-values for the number of differences")
    summarize.add_argument("--digits", type=int, metavar="N", help="the number of decimals")
    summarize.add_argument("--format", choices=["text", "markdown", "latex", "html", "csv"], default="text")
    summarize.set_defaults(run=_summarize)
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


def _summarize(arguments: argparse.Namespace) -> None:
    models = _named_models(arguments.reports, arguments.model)
    # Imported here for the same reason as `compare`.
    from lightning_evalkit.summary import summarize

    options = {name: getattr(arguments, name) for name in ("baseline", "intervals", "correction", "digits")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", EvalWarning)
        summary = summarize(models, arguments.metrics, **options)
    for warning in caught:
        print(f"lightning-evalkit: {warning.message}", file=sys.stderr)
    if arguments.format != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        # These go into files, and Windows' default encoding for those lacks the arrows.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    text = str(summary) if arguments.format == "text" else getattr(summary, f"to_{arguments.format}")()
    print(text.rstrip("\n"))


def _named_models(single_reports: list[str], named: list[list[str]]) -> dict[str, list[str]]:
    """The paths of each model's reports."""
    paths = _expand_patterns(single_reports)
    stems = [PurePath(path).stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else paths
    entries = [(name, [path]) for name, path in zip(names, paths, strict=True)]
    for name, *patterns in named:
        # Taken as the name, the first seed would be lost without a word.
        if name.lower().endswith(".json") or os.path.isfile(name) or not patterns:
            raise ValueError(
                f"--model takes a name and then the reports, but got {' '.join([name, *patterns[:1]])}. "
                "Write it as in: --model ours seed0.json seed1.json"
            )
        entries.append((name, _expand_patterns(patterns)))
    if not entries:
        raise ValueError("summarize needs reports, as in: --model base base/*.json --model ours ours/*.json")
    models: dict[str, list[str]] = {}
    for name, reports in entries:
        if name in models:
            raise ValueError(f"Two models are called {name!r}. List all seeds of a model after one --model NAME.")
        models[name] = reports
    return models


def _expand_patterns(patterns: list[str]) -> list[str]:
    """Those that the shell has left: on Windows, in quotes, and in URLs."""
    paths = []
    for pattern in patterns:
        if exists(pattern):
            paths.append(pattern)
            continue
        filesystem, target = locate(pattern)
        if "://" in pattern:
            matches = [filesystem.unstrip_protocol(path) for path in filesystem.glob(target)]
        else:
            matches = glob.glob(os.path.expanduser(pattern), recursive=True)
        if not matches:
            raise ValueError(f"No file matches {pattern}. To name a model, write: --model NAME REPORT [REPORT ...]")
        paths += sorted(matches)
    return paths
