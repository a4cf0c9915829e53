"""Lets `import narrowlab` be enough for `from_pretrained`, without importing torch or a library.

Once a library has its table of backends, a stand-in enters it, which imports the real one if used.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

TABLES = "transformers.quantizers.auto", "diffusers.quantizers.auto"


def _enter(table: ModuleType) -> None:
    def real() -> Any:
        library = table.__name__.partition(".")[0]
        return import_module(f"narrowlab.integrations.{library}").NarrowlabConfig

    class NarrowlabConfig:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return real()(*args, **kwargs)

        @staticmethod
        def from_dict(*args: Any, **kwargs: Any) -> Any:
            return real().from_dict(*args, **kwargs)

    vars(table).get("AUTO_QUANTIZATION_CONFIG_MAPPING", {}).setdefault("narrowlab", NarrowlabConfig)


class _Watcher:
    """A finder for `sys.meta_path`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in TABLES else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_enter(module: ModuleType) -> None:
                run(module)
                _enter(module)

            spec.loader.exec_module = run_and_enter
        return spec


def register() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in sys.modules.keys() & TABLES:
        _enter(sys.modules[name])
