"""Reading parameters out of a running notebook, and running the cells of a bundled one."""

import ast
import json
import linecache
import numbers
import sys
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from os import PathLike
from typing import Any

from narrowlab.runtime.paths import bundled

INJECTED_HEADER = "# Parameters\n"  # papermill starts the cell that it injects with this
FOLDERS = ("out", "replay", "resume", "before", "after")
OBJECTS = ("formats", "model", "inputs", "cluster", "device", "dtype")  # may be more than text
NO_BARS = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # for a process that logs

Assignments = dict[str, ast.expr]


def given_in(
    namespace: Mapping[str, Any], known: Collection[str], if_listed: Collection[str] = ()
) -> dict[str, Any]:
    """The notebook's values for `known`, and any name that was meant as one of them.

    papermill only warns of a misspelt parameter, and then runs with the default. Those of
    `if_listed` are common names of variables, and count only if the parameters cell has them.
    """
    listed: Assignments = {}  # by the parameters cell as it last ran, and by papermill
    later: Assignments = {}
    dropped, read, misspelt = set[str](), set[str](), set[str]()
    for source in namespace.get("_ih", ()):
        tree = parsed(source)
        assigned = assignments(tree)
        read |= {
            one.id
            for one in ast.walk(tree)
            if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)
        }
        ours, before = assigned.keys() & known, listed.keys() & known
        if source.startswith(INJECTED_HEADER):
            misspelt |= assigned.keys() - listed.keys() - later.keys()  # users may add their own
            listed, later = listed | assigned, {k: v for k, v in later.items() if k not in assigned}
        elif len(ours) > max(1, len(before) / 2):
            dropped |= before if len(ours & before) > len(before) / 2 else set()
            listed, later = assigned, {k: v for k, v in later.items() if k not in assigned}
        else:
            later |= assigned
    for name in sorted(listed.keys() - known - read - misspelt):
        if get_close_matches(name.lower(), [one.lower() for one in known], cutoff=0.7):
            misspelt.add(name)
        else:
            print(f"{name} is not a parameter of this study, and nothing has used it.")
    absent = (dropped - later.keys() | set(if_listed if "_ih" in namespace else ())) - listed.keys()
    given = {
        name: namespace[name] for name in sorted({*known, *misspelt} - absent) if name in namespace
    }
    for name in given.keys() & later.keys():
        if not _is_setting(name, given[name], later[name]):
            print(f"{name} is taken for a variable of yours; set the parameter in its own cell.")
            expression = ast.unparse(listed[name]) if name in listed else "None"
            given[name] = eval(expression, dict(namespace))
    return given


def _is_setting(name: str, value: Any, written: ast.expr) -> bool:
    """Whether a value from outside the parameters cell is meant for the parameter `name`."""
    if value is None or isinstance(value, PathLike) or name in OBJECTS:
        return True
    if name in FOLDERS:  # computed text is more often a model's answer than a path
        return isinstance(value, str) and isinstance(written, ast.Constant | ast.JoinedStr)
    is_array = type(value).__module__ == "numpy"
    return is_array or isinstance(value, str | numbers.Real | list | tuple | range | set)


def parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # a live cell that failed stays in the history
        return ast.parse("")


def assignments(tree: ast.AST) -> Assignments:
    """What each global name is last set to."""

    def walk(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                for at, name in enumerate(names):
                    picked = ast.Subscript(node.value, ast.Constant(at))
                    if isinstance(name, ast.Name):
                        yield name.id, node.value if name is target else picked
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    return dict(walk(tree))


def is_live() -> bool:
    """Whether a person is at this kernel. papermill and nbconvert allow it no input."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    request = getattr(shell, "parent_header", None)
    return bool(request and request["content"].get("allow_stdin", True))


def notebooks() -> list[str]:
    return [path.stem for path in bundled("notebooks").glob("*.ipynb")]


def _cells(notebook: str) -> list[dict[str, Any]]:
    return json.loads((bundled("notebooks") / f"{notebook}.ipynb").read_bytes())["cells"]


def title(notebook: str) -> str:
    return _cells(notebook)[0]["source"][0].strip("# \n").replace("*", "")


def execute(notebook: str, tag: str, names: dict[str, Any]) -> dict[str, Any]:
    """Run the cells with `tag` of a bundled notebook, with `names` as their globals."""
    for number, cell in enumerate(_cells(notebook), 1):
        if tag in cell["metadata"].get("tags", ()):
            file, lines = f"<{notebook}.ipynb, cell {number}>", cell["source"]
            linecache.cache[file] = (0, None, lines, file)  # for tracebacks, and for the compiler
            exec(compile("".join(lines), file, "exec"), names)
    return names
