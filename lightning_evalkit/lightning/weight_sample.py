"""A few of a model's weights, to notice that a test uses other weights than the validation that tuned its threshold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_evalkit.batches.contents import is_readable

# By parameter name: its "shape", the "precision" of its type and some "values". Plain data, for a checkpoint.
WeightSample = dict[str, dict[str, Any]]

_MAX_PARAMETERS = 32
_VALUES_PER_PARAMETER = 8


def sample_weights(module: nn.Module) -> WeightSample:
    """Of the last trainable parameters, as the first ones are often frozen. This waits for the device."""
    parameters = _readable_parameters(module)
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    names = (trainable or list(parameters))[-_MAX_PARAMETERS:]
    return {name: _sample(parameters[name]) for name in names}


def weights_differ(sample: WeightSample, module: nn.Module) -> bool:
    """By more than a change of their type explains. Parameters that are now sharded or gone are not compared."""
    parameters = _readable_parameters(module)
    for name, then in sample.items():
        if name not in parameters or list(parameters[name].shape) != then["shape"]:
            continue
        now = _sample(parameters[name])
        precision = max(now["precision"], then["precision"])
        # float16 has no relative precision near 0.
        if not np.allclose(now["values"], then["values"], rtol=precision, atol=precision * 1e-4, equal_nan=True):
            return True
    return False


def _readable_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if not nn.parameter.is_lazy(parameter) and is_readable(parameter) and parameter.is_floating_point()
    }


def _sample(parameter: Tensor) -> dict[str, Any]:
    stride = max(1, parameter.numel() // _VALUES_PER_PARAMETER)
    values = parameter.detach().flatten()[::stride][:_VALUES_PER_PARAMETER]
    return {"shape": list(parameter.shape), "precision": torch.finfo(parameter.dtype).eps, "values": values.tolist()}
