"""The server side of the tab: a list of all records, one record's content, and the static files."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from lightning_evalkit.dashboard import record
from lightning_evalkit.dashboard.assets import assets

JSON = "application/json"


class EvaluationPlugin(TBPlugin):
    plugin_name = record.PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider

    def is_active(self) -> bool:
        # TensorBoard shows the tab by itself once the logs hold data under `plugin_name`.
        return False

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/tab.js", tab_name="Evaluation")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Callable[[Request], Response]] = {"/index": self._index, "/content": self._content}
        for name, text in assets().items():
            kind = "text/css" if name.endswith(".css") else "text/javascript"
            routes[f"/{name}"] = partial(Respond, content=text, content_type=kind)
        return {path: Request.application(route) for path, route in routes.items()}

    def _scope(self, request: Request) -> dict[str, Any]:
        return {
            "ctx": plugin_util.context(request.environ),
            "experiment_id": plugin_util.experiment_id(request.environ),
            "plugin_name": self.plugin_name,
        }

    def _index(self, request: Request) -> Response:
        """Every record's header, oldest first."""
        entries = []
        for run, tags in self._provider.list_blob_sequences(**self._scope(request)).items():
            for tag, series in tags.items():
                if series.max_step is None:  # Purged by a writer that restarted at an earlier step.
                    continue
                try:
                    header = record.read_header(series.plugin_content)
                except record.Unreadable as error:
                    header = {"problem": str(error)}
                place = {"run": run, "tag": tag, "step": series.max_step, "time": series.max_wall_time or 0}
                entries.append(header | place)
        entries.sort(key=lambda entry: (entry["time"], entry["tag"], entry["run"]))
        return Respond(request, entries, JSON)

    def _content(self, request: Request) -> Response:
        run, tag = request.args.get("run", ""), request.args.get("tag", "")
        scope = self._scope(request)
        found = self._provider.read_blob_sequences(
            **scope, downsample=1, run_tag_filter=RunTagFilter(runs=[run], tags=[tag])
        )
        blobs = [blob for datum in found.get(run, {}).get(tag, []) for blob in datum.values]
        if not blobs:
            return Respond(request, {"problem": "This evaluation is not in the logs."}, JSON, code=404)
        try:
            content = record.read_content(self._provider.read_blob(scope["ctx"], blob_key=blobs[0].blob_key))
        except record.Unreadable as error:
            return Respond(request, {"problem": str(error)}, JSON, code=422)
        return Respond(request, content, JSON)
