"""Reads the hyperparameters of TensorBoard's HParams tab, for runs whose records hold none."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from lightning_evalkit.dashboard.origin import Hyperparameters, plain_hyperparameters


def logged_hyperparameters(provider: Any, arguments: Mapping[str, Any]) -> dict[str, Hyperparameters]:
    """By run. `arguments` name the experiment."""
    series_by_run = provider.list_tensors(**{**arguments, "plugin_name": metadata.PLUGIN_NAME})
    by_run = {}
    for run, series_by_tag in series_by_run.items():
        series = series_by_tag.get(metadata.SESSION_START_INFO_TAG)
        if series is None:
            continue
        try:
            logged = plugin_data_pb2.HParamsPluginData.FromString(series.plugin_content).session_start_info.hparams
        except DecodeError:
            continue
        kinds = {name: value.WhichOneof("kind") for name, value in logged.items()}
        by_run[run] = plain_hyperparameters({name: getattr(logged[name], kind) for name, kind in kinds.items() if kind})
    return by_run
