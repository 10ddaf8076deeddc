"""A report as a notebook shows it."""

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.html_tables import list_html, notebook_html, table_html, title_html
from lightning_evalkit.report.tables import summary_tables
from lightning_evalkit.report.text import report_heading


def report_html(report: ReportData) -> str:
    """The same content as `print(report)`."""
    blocks = [title_html(report_heading(report))]
    blocks += [table_html(table) for table in summary_tables(report)]
    if report.findings:
        blocks.append(list_html("Findings", report.findings))
    if report.notes:
        blocks.append(list_html("Notes", report.notes.values()))
    return notebook_html(blocks)
