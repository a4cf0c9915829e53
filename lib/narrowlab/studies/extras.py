"""Packages that only some studies need."""

from importlib.util import find_spec

from narrowlab.studies.parameters import ParameterError


def require(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise ParameterError(
            f"this study needs {', '.join(missing)}; run pip install 'narrowlab[{extra}]', "
            f"or pip install -e '.[{extra}]' in a checkout"
        )
