"""The view of one report as a single HTML file."""

import base64
import html
from datetime import datetime, timezone

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.json_file import to_json
from lightning_evalkit.report.text import printable
from lightning_evalkit.report.view.assets import static_files
from lightning_evalkit.report.view.content import view_content, view_header

_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; img-src data:">
<title>Evaluation: {title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<script type="importmap">{imports}</script>
<script type="application/json" id="report">{report}</script>
<script type="module">import "evalkit/page.js";</script>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
"""


def html_page(report: ReportData, title: str) -> str:
    """A page that holds the report's data, the scripts and the styles."""
    files = static_files()
    style = "".join(text for name, text in files.items() if name.endswith(".css"))
    imports = {f"evalkit/{name}": _module_url(text) for name, text in files.items() if name.endswith(".js")}
    saved = datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    title = printable(title)
    document = {"title": title, "saved": saved, "header": view_header(report), "content": view_content(report)}
    # Without a literal "<", no class name can close the script element.
    report_json = to_json(document).replace("<", "\\u003c")
    import_map = to_json({"imports": imports})
    return _TEMPLATE.format(title=html.escape(title), style=style, imports=import_map, report=report_json)


def _module_url(source: str) -> str:
    # A module at a data: URL has no folder, so its imports must go through the import map.
    mapped_source = source.replace(' from "./', ' from "evalkit/')
    encoded = base64.b64encode(mapped_source.encode()).decode()
    return f"data:text/javascript;charset=utf-8;base64,{encoded}"
