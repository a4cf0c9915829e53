"""Reading parameters out of a running notebook."""

import ast
from collections.abc import Collection, Mapping
from typing import Any

INJECTED_HEADER = "# Parameters\n"  # papermill starts the cell that it injects with this


def given_in(namespace: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The notebook's values for `known`, and any other name that papermill injected.

    papermill only warns of a misspelt parameter, and then runs with the default.
    """
    names, declared = set(known), set[str]()
    for source in namespace.get("_ih", ()):
        if source.startswith(INJECTED_HEADER):
            names |= _assigned(source) - declared  # users may add parameters of their own
        declared |= _assigned(source)
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _assigned(source: str) -> set[str]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # a live cell that failed stays in the history
        return set()
    assignments = [statement for statement in statements if isinstance(statement, ast.Assign)]
    return {
        target.id for one in assignments for target in one.targets if isinstance(target, ast.Name)
    }
