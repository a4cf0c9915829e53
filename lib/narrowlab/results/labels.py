"""Cases and modes in words."""

from narrowlab.results.schema import Labels

CLOCKS = {"device": "device time", "wall": "wall clock"}


def case_label(case: Labels) -> str:
    """Text stands alone, a number has its name, and M, K and N make a shape: `gelu 1×64→64`."""
    shape = [name for name in "KHN" if name in case] if {"M", "K", "N"} <= case.keys() else []
    words = [
        value if isinstance(value, str) else f"{name}={value}"
        for name, value in case.items()
        if not (shape and name in ("M", *shape))
    ]
    if shape:
        words.append(f"{case['M']}×" + "→".join(str(case[name]) for name in shape))
    return " ".join(words)


def mode_label(mode: Labels) -> str:
    others = {k: v for k, v in mode.items() if k not in ("compiled", "clock", "cache")}
    words = [
        case_label(others),
        ("compiled" if mode["compiled"] else "eager") if "compiled" in mode else None,
        CLOCKS.get(str(mode.get("clock"))),
        f"{mode['cache']} cache" if "cache" in mode else None,
    ]
    return ", ".join(filter(None, words))
