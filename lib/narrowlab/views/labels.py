"""Cases and modes in words."""

from collections.abc import Iterable

from narrowlab.results.schema import Labels, Result

CLOCKS = {"device": "device time", "wall": "wall clock"}


OPS = {"swiglu": "SwiGLU", "geglu": "GeGLU", "gelu": "GELU", "linear": "Linear"}
PRODUCERS = {
    "adaln_fp8": "AdaLN→FP8",
    "layernorm_fp8": "LayerNorm→FP8",
    "adaln_nvfp4": "AdaLN→NVFP4",
    "adaln_int8": "AdaLN→rotated int8",
    "table_bf16": "Table→16 bits",
    "table_nvfp4": "Table→NVFP4",
    "six_way": "Six-way modulation",
    "adaln_gemm": "AdaLN + one layer",
    "adaln_qkv": "AdaLN + Q, K, V",
}


def shape_label(case: Labels) -> str:
    return "→".join(str(case[name]) for name in ("K", "H", "N") if name in case)


def case_label(case: Labels) -> str:
    if "producer" in case:
        return f"{PRODUCERS[str(case['producer'])]} {case['rows']}×{case['dim']}"
    if "op" in case:
        return f"W{case['bits']} {OPS[str(case['op'])]} {case['M']}×{shape_label(case)}"
    if {"M", "K", "N"} <= case.keys():
        suffix = ", outliers" if case.get("inputs") == "outliers" else ""
        return "{M}×{K}→{N}".format_map(case) + suffix
    return str(case.get("model") or " ".join(f"{name}={value}" for name, value in case.items()))


def mode_label(mode: Labels) -> str:
    words = [
        mode.get("pass"),
        ("compiled" if mode["compiled"] else "eager") if "compiled" in mode else None,
        CLOCKS.get(str(mode.get("clock"))),
        f"{mode['cache']} cache" if "cache" in mode else None,
    ]
    return ", ".join(str(word) for word in words if word)


def distinct(labels: Iterable[Labels]) -> list[Labels]:
    return [dict(items) for items in dict.fromkeys(tuple(one.items()) for one in labels)]


def timed_modes(result: Result) -> list[Labels]:
    """The modes that were timed, eager and compiled as one, the most telling first."""
    modes = distinct(
        {name: value for name, value in row.mode.items() if name != "compiled"}
        for row in result.rows
        if row.samples_us
    )
    # As it happens, the alphabet has the right order for each of the three.
    return sorted(
        modes, key=lambda mode: [str(mode.get(name)) for name in ("cache", "clock", "pass")]
    )


def main_mode(result: Result) -> Labels:
    """The most telling of the timed modes; empty if nothing was timed."""
    return next(iter(timed_modes(result)), {})
