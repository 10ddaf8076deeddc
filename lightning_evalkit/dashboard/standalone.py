"""The view of one report as a single HTML file."""

import base64

from lightning_evalkit.dashboard.assets import assets
from lightning_evalkit.dashboard.content import content
from lightning_evalkit.dashboard.record import header, to_json
from lightning_evalkit.report import Report

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; img-src data:">
<title>Evaluation</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<script type="importmap">{imports}</script>
<script type="application/json" id="report">{report}</script>
<script type="module">import "evalkit/page.js";</script>
<body><noscript>This report needs JavaScript.</noscript></body>
</html>
"""


def page(report: Report) -> str:
    files = assets()
    imports = {f"evalkit/{name}": _module(text) for name, text in files.items() if name.endswith(".js")}
    document = {"header": header(report, "", None, None, 0), "content": content(report)}
    return PAGE.format(
        style="".join(text for name, text in files.items() if name.endswith(".css")),
        imports=to_json({"imports": imports}),
        # No name may close the script element.
        report=to_json(document).replace("<", "\\u003c"),
    )


def _module(source: str) -> str:
    # A module at a data: URL has no folder, so its imports go through the import map.
    mapped = source.replace(' from "./', ' from "evalkit/')
    return "data:text/javascript;charset=utf-8;base64," + base64.b64encode(mapped.encode()).decode()
