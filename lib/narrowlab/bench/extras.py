"""Packages that only some studies need."""

from importlib.util import find_spec

from narrowlab.bench.parameters.common import ParameterError

EXTRAS = {
    "images": ("accelerate", "diffusers", "lpips", "skimage", "transformers"),
    "model": ("scipy", "transformers"),
}


def require(extra: str) -> None:
    if missing := [name for name in EXTRAS[extra] if not find_spec(name)]:
        raise ParameterError(
            f"this study needs {', '.join(missing)}; run pip install 'narrowlab[{extra}]', "
            f"or pip install -e '.[{extra}]' in a checkout"
        )
