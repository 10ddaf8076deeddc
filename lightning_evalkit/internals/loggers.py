"""The private parts of Lightning's loggers, and of a Weights & Biases run, that we use."""

from collections.abc import Callable
from typing import Any


def key_prefix(logger: Any) -> str:
    """What a logger puts before each key because of its `prefix` argument, such as `run-`."""
    if not logger._prefix:
        return ""
    return logger._prefix + logger.LOGGER_JOIN_CHAR


def call_before_wandb_finish(run: Any, function: Callable[[], None]) -> bool:
    """Make `wandb.finish()` call `function` once, while the run still takes data. Returns whether that worked."""
    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        hook = TeardownHook(function, TeardownStage.EARLY)
        if hook not in run._teardown_hooks:
            run._teardown_hooks.append(hook)
    except (ImportError, AttributeError, TypeError):
        return False
    return True
