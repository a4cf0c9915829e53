"""Proving that a subclass of `nn.Linear`, such as Falcon's, computes x·Wᵀ + bias and no more."""

from inspect import CO_VARARGS, CO_VARKEYWORDS
from typing import Any

from torch import fx, nn

# A forward that names nothing else cannot depend on a flag or a mode, so one trace is a proof.
NAMES = {"weight", "bias", "T", "t", "mT", "transpose", "matmul", "add", "linear", "forward"}
NAMESPACES = {"super", "torch", "nn", "Linear", "functional", "F"}
TRANSPOSITIONS = {
    ("getattr", "T"), ("getattr", "mT"), ("t",),
    ("transpose", 0, 1), ("transpose", 1, 0), ("transpose", -1, -2), ("transpose", -2, -1),
}  # fmt: skip


def is_plain_product(kind: type[nn.Module], has_bias: bool) -> bool:
    if not issubclass(kind, nn.Linear):
        return False
    ancestors = kind.__mro__[: kind.__mro__.index(nn.Linear)]
    if not all(_is_closed(vars(one)["forward"]) for one in ancestors if "forward" in vars(one)):
        return False
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "W", "b"))
    layer: Any = object.__new__(kind)
    vars(layer).update(weight=weight, bias=bias if has_bias else None)
    try:
        found = _term(tracer.create_arg(layer.forward(x)))
    except Exception:  # whatever cannot be traced is not proved
        return False
    product = ("matmul", "x", ("transposed", "W"))
    wanted = (("add", product, "b"), ("add", "b", product)) if has_bias else (product,)
    has_no_other_step = all(node.users or _term(node) in (found, "b") for node in graph.nodes)
    return found in wanted and has_no_other_step


def _is_closed(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return (
        code is not None
        and (code.co_argcount, code.co_kwonlyargcount) == (2, 0)
        and not code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
        and set(code.co_names) <= NAMES | NAMESPACES
        and set(code.co_freevars) <= {"__class__"}
    )


def _term(node: Any) -> Any:
    """A traced value as nested tuples, with one spelling for each operation."""
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return node.target
    name = getattr(node.target, "__name__", node.target)
    first, *rest = map(_term, (*node.args, *node.kwargs.values()))
    if first == "W" and (name, *rest) in TRANSPOSITIONS:
        return "transposed", first
    if name == "linear":
        product = "matmul", first, ("transposed", rest[0])
        return product if rest[1:] in ([], [None]) else ("add", product, *rest[1:])
    return name, first, *rest
