"""The FSDP2 of torch 2.11 fails on integer parameters, so there a quantized weight stays whole.

It offers no hook for that. Importing this module makes it treat stored tensors as buffers.
"""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_init

from narrowlab.nn.linear import QuantLinear

_managed_by_torch = _fsdp_init._get_managed_states


def _managed(modules: list[nn.Module], *rest: Any) -> tuple[list[nn.Parameter], list[Tensor]]:
    parameters, buffers = _managed_by_torch(modules, *rest)
    layers = [module for module in modules if isinstance(module, QuantLinear)]
    stored = {tensor for layer in layers for tensor in layer.tensors.values()}
    if whole := [one for one in parameters if one in stored]:
        warnings.warn(
            "each rank keeps quantized weights whole; torch 2.14 shards them", stacklevel=1
        )
    return [one for one in parameters if one not in stored], [*buffers, *whole]


_fsdp_init._get_managed_states = _managed  # type: ignore[assignment]
