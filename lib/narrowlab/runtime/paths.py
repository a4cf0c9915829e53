"""Where the files that ship beside the code are."""

from pathlib import Path


def bundled(name: str) -> Path:
    """`csrc` or `notebooks`: inside an installed package, or at the top of the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name
