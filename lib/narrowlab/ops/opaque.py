"""Showing a function to `torch.compile` as one op that it cannot look into."""

from collections.abc import Callable
from typing import Any

import torch


def register(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines `torch.ops.narrowlab.{name}`. `fake` gives an empty tensor like the result.

    `torch.library.custom_op` would add Python wrappers that cost more than a launch.
    """
    qualified = f"narrowlab::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, fake)
