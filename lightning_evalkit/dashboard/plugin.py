"""The server side of the tab. It serves the list of all records, one record's content, and the static files."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from lightning_evalkit.dashboard.logged_hyperparameters import logged_hyperparameters
from lightning_evalkit.dashboard.record import PLUGIN_NAME, UnreadableRecordError, read_content, read_header
from lightning_evalkit.report.json_file import to_json
from lightning_evalkit.report.view.assets import static_files

_JSON = "application/json"


class EvaluationPlugin(TBPlugin):
    """The Evaluation tab. TensorBoard finds this class through an entry point in `pyproject.toml`."""

    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider
        # By the stored bytes. The tab asks for all headers every few seconds.
        self._headers: dict[bytes, dict[str, Any]] = {}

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
        """The header of every record, oldest first. It is left out if the request names the current `version`."""
        arguments = self._provider_arguments(request)
        series_by_run = self._provider.list_blob_sequences(**arguments)
        records = sorted(
            (series.max_wall_time or 0, tag, run, series.max_step, series.plugin_content)
            for run, series_by_tag in series_by_run.items()
            for tag, series in series_by_tag.items()
            # TensorBoard removes the data when a writer restarts at an earlier step.
            if series.max_step is not None
        )
        version = str(hash(tuple(records)))
        if request.args.get("version") == version:
            return Respond(request, {"version": version}, _JSON)

        known = self._headers
        self._headers = headers = {stored: known.get(stored) or _header_or_problem(stored) for *_, stored in records}
        entries = [headers[stored] | {"run": run, "tag": tag, "step": step} for _, tag, run, step, stored in records]
        hyperparameters = logged_hyperparameters(self._provider, arguments)
        return Respond(request, to_json({"version": version, "headers": entries, "logged": hyperparameters}), _JSON)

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


def _header_or_problem(stored: bytes) -> dict[str, Any]:
    try:
        return read_header(stored)
    except UnreadableRecordError as error:
        return {"problem": str(error)}
