"""The server side of the tab. It serves the list of all records, one record's content, and the static files."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from lightning_evalkit.dashboard.record import PLUGIN_NAME, UnreadableRecordError, read_content, read_header
from lightning_evalkit.report.json_file import to_json
from lightning_evalkit.report.view.assets import static_files

_JSON = "application/json"


class EvaluationPlugin(TBPlugin):
    """The Evaluation tab. TensorBoard finds this class through an entry point in `pyproject.toml`."""

    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider

    def is_active(self) -> bool:
        """TensorBoard shows the tab by itself once the logs hold data under `plugin_name`."""
        return False

    def frontend_metadata(self) -> FrontendMetadata:
        """The tab's name, and the script that draws it."""
        return FrontendMetadata(es_module_path="/tab.js", tab_name="Evaluation")

    def get_plugin_apps(self) -> dict[str, Any]:
        """A WSGI application for each path that the tab's scripts ask for."""
        routes: dict[str, Callable[[Request], Response]] = {"/index": self._index, "/content": self._content}
        for name, text in static_files().items():
            content_type = "text/css" if name.endswith(".css") else "text/javascript"
            routes[f"/{name}"] = partial(Respond, content=text, content_type=content_type)
        return {path: Request.application(route) for path, route in routes.items()}

    def _provider_arguments(self, request: Request) -> dict[str, Any]:
        return {
            "ctx": plugin_util.context(request.environ),
            "experiment_id": plugin_util.experiment_id(request.environ),
            "plugin_name": self.plugin_name,
        }

    def _index(self, request: Request) -> Response:
        """The header of every record, oldest first."""
        series_by_run = self._provider.list_blob_sequences(**self._provider_arguments(request))
        entries = []
        for run, series_by_tag in series_by_run.items():
            for tag, series in series_by_tag.items():
                # TensorBoard removes the data when a writer restarts at an earlier step.
                if series.max_step is None:
                    continue
                try:
                    header = read_header(series.plugin_content)
                except UnreadableRecordError as error:
                    header = {"problem": str(error)}
                location = {"run": run, "tag": tag, "step": series.max_step, "time": series.max_wall_time or 0}
                entries.append(header | location)
        entries.sort(key=lambda entry: (entry["time"], entry["tag"], entry["run"]))
        return Respond(request, entries, _JSON)

    def _content(self, request: Request) -> Response:
        """The content of the record with the run and the tag that the request names."""
        blob = self._read_blob(request)
        if blob is None:
            return Respond(request, {"problem": "This evaluation is not in the logs."}, _JSON, code=404)
        try:
            content = read_content(blob)
        except UnreadableRecordError as error:
            return Respond(request, {"problem": str(error)}, _JSON, code=422)
        # As text, because `Respond` would first walk through every number in Python.
        return Respond(request, to_json(content), _JSON)

    def _read_blob(self, request: Request) -> bytes | None:
        run = request.args.get("run", "")
        tag = request.args.get("tag", "")
        arguments = self._provider_arguments(request)
        only_this_record = RunTagFilter(runs=[run], tags=[tag])
        data_by_run = self._provider.read_blob_sequences(**arguments, downsample=1, run_tag_filter=only_this_record)
        for datum in data_by_run.get(run, {}).get(tag, []):
            for reference in datum.values:
                return self._provider.read_blob(arguments["ctx"], blob_key=reference.blob_key)
        return None
