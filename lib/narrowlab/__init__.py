"""A Jupyter workbench for low-precision inference.

Names load at first use, so that drawing a report does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from narrowlab.integrations import registration
from narrowlab.moved import MovedModules

if TYPE_CHECKING:
    from narrowlab import ops
    from narrowlab.convert.checkpoint import load, save
    from narrowlab.convert.planning import plan
    from narrowlab.convert.quantize import dequantize, quantize
    from narrowlab.hazards import check_format
    from narrowlab.integrations.attention import quantize_attention
    from narrowlab.integrations.fusion import fuse
    from narrowlab.integrations.peft import merge_lora
    from narrowlab.nn.ffn import QuantFFN

__all__ = [
    "QuantFFN",
    "check_format",
    "dequantize",
    "fuse",
    "load",
    "merge_lora",
    "ops",
    "plan",
    "quantize",
    "quantize_attention",
    "save",
]
__version__ = "0.1.0"

_MODULES = {
    "QuantFFN": "nn.ffn",
    "check_format": "hazards",
    "dequantize": "convert.quantize",
    "fuse": "integrations.fusion",
    "load": "convert.checkpoint",
    "merge_lora": "integrations.peft",
    "plan": "convert.planning",
    "quantize": "convert.quantize",
    "quantize_attention": "integrations.attention",
    "save": "convert.checkpoint",
}

sys.meta_path.insert(0, MovedModules())
registration.register()


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
