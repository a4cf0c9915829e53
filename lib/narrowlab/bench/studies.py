"""A study: a function that is run for every case and contender."""

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from narrowlab import cells
from narrowlab.bench.case import Case
from narrowlab.bench.checksum import checksum, checksum_of_data, checksum_of_model
from narrowlab.bench.parameters import ParameterError, Parameters, WithLayers, parsing
from narrowlab.bench.parameters.common import parsed
from narrowlab.bench.parameters.layers import DEFAULT_M, with_model
from narrowlab.bench.runner import Entry, preview, run_study
from narrowlab.bench.runner.cases import CaseSpec
from narrowlab.bench.runner.hosts import check_travels
from narrowlab.bench.runner.resume import STUDY
from narrowlab.bench.shapes import layers
from narrowlab.results.frame import RESERVED
from narrowlab.results.schema import CONTROL, Result
from narrowlab.results.wording import suggest
from narrowlab.views import Report

SETS = ("shapes", "model")  # which give M, K and N
Axes = dict[str, Any]
Entries = list[Entry] | Callable[..., Iterable[Entry]]


def study(
    question: str,
    baseline: Any = None,
    *,
    name: str | None = None,
    control: str | None = None,
    rival: str | None = None,
) -> Callable[[Callable[..., Any]], "Study"]:
    """Decorates `function(case, contender, **axes)`, which returns a `Timed`.

    The `baseline` is a contender or its name, and by default the first. It runs twice, to show the
    noise, unless `control` names another. Tables also give speedups over the `rival`.
    """
    if not isinstance(question, str):
        raise TypeError('a study needs its question: @bench.study("Is it faster?")')
    return lambda one: Study(one, question, name or one.__name__, baseline, control, rival)


@dataclass
class Study:
    function: Callable[..., Any]
    question: str
    name: str
    baseline: Any
    control: str | None
    rival: str | None

    def __post_init__(self) -> None:
        arguments = list(inspect.signature(self.function).parameters.values())
        if len(arguments) < 2:
            raise TypeError(f"{self.name} must take (case, contender), and then its axes")
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"{self.name!r} cannot name a folder; give the study a plain name=")
        self.axes = {one.name: one.default for one in arguments[2:] if one.kind != one.VAR_KEYWORD}
        self.takes_any = any(one.kind == one.VAR_KEYWORD for one in arguments)

    def parameters(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """The axes and settings among a notebook's `globals()`, to pass on to `run`."""
        known = {*self.axes, *Parameters.model_fields, *SETS}
        return cells.given_in(namespace, known, {"model"} - self.axes.keys())

    def run(self, contenders: Any = (), parameters: Any = None, **given: Any) -> Report:
        """Check and time every contender on every combination of the axes, and leave a report.

        `given` holds axes, each one value or a list, and settings such as `device` and `compile`.
        Beyond a grid, `cases` lists each case's axes; `entries`, a list or a function of the axes,
        says who enters in which modes; and `fixed` holds further arguments for the function.
        """
        return run_study(*self._planned(contenders, parameters, **given))

    def preview(self, contenders: Any = (), parameters: Any = None, **given: Any) -> Report:
        """Like `run`, in this process and leaving no file: for controls that measure again."""
        return preview(*self._planned(contenders, parameters, **given))

    def _planned(
        self,
        contenders: Any,
        parameters: Parameters | None,
        cases: Iterable[Axes] | None = None,
        entries: Entries | None = None,
        fixed: dict[str, Any] | None = None,
        **given: Any,
    ) -> tuple[Result, Parameters, list[CaseSpec]]:
        fixed = fixed or {}
        names = given.keys() & Parameters.model_fields.keys() - self.axes.keys()
        settings = {name: given.pop(name) for name in names}
        if parameters and settings:
            raise ParameterError(f"{', '.join(settings)}: with parameters, set it among them")
        parameters = parameters or Parameters.resolve(**settings)
        result = Result(study=self.name, complete=False, parameters={}, environment={}, rows=[])
        if parameters.replay:
            return result, parameters, []
        named = self._named(contenders)
        result.question, result.rival = self.question, self.rival
        result.baseline = next(iter(named))
        result.control, result.parameters = self.control or result.baseline, parameters.stored()
        grid = self._grid(cases, given, parameters, fixed)
        for name in grid[0] if cases is None else ():
            result.parameters[name] = list(dict.fromkeys(_label(axes[name]) for axes in grid))
        result.definitions = self._definitions(named, parameters, grid, fixed)
        if parameters.isolate:
            check_travels(named | {self.name: self.function})

        everyone = [Entry(one, {"compiled": x}) for one in named for x in parameters.compilations]
        everyone.append(Entry(CONTROL, {"compiled": False}))
        specs = []
        for axes in grid:
            labels = {name: _label(value) for name, value in axes.items()}
            function = partial(self.function, **axes, **fixed)
            entered = list(entries(**axes)) if callable(entries) else entries or everyone
            case = partial(Case, function, named, result.control, parameters)
            specs.append(CaseSpec(labels, parameters, entered, case))
        if len({str(spec.labels) for spec in specs}) < len(specs):
            raise ParameterError("two cases have the same name; use numbers or text for the axes")
        return result, parameters, specs

    def _definitions(
        self, named: dict[str, Any], parameters: Parameters, grid: list[Axes], fixed: Axes
    ) -> dict[str, str]:
        """Checksums of whatever decides the rows and is not among the stored parameters."""
        values = {id(value): value for axes in grid for value in axes.values()}
        objects = [one for one in values.values() if not isinstance(one, bool | int | float | str)]
        code = {"inputs": getattr(parameters, "inputs", None), "an axis": objects}
        sums = {
            name: checksum(one) for name, one in (named | code | {STUDY: self.function}).items()
        }
        sums |= {name: checksum_of_data(value) for name, value in fixed.items()}
        has_weights = getattr(parameters, "weights", None) != "random"
        if has_weights and not isinstance(parameters, WithLayers):  # which take only its shapes
            sums["model"] = checksum_of_model(getattr(parameters, "model", None))
        return {name: value for name, value in sums.items() if value}

    def _named(self, contenders: Any) -> dict[str, Any]:
        """The baseline first."""
        if isinstance(contenders, Mapping):
            named = {str(name): one for name, one in contenders.items()}
        else:
            named = {}
            for one in parsed("contenders", parsing.items, contenders) if contenders else ():
                if named.setdefault(name := str(_label(one)), one) != one:
                    raise ParameterError(f"contenders: two are named {name!r}; give a dict by name")
        if (base := self.baseline) is not None:
            same = (name for name, one in named.items() if one is base)
            name = next(same, str(_label(base)))
            if not isinstance(base, str) and named.get(name, base) is not base:
                raise ParameterError(f"contenders: {name!r} is the baseline's name; use another")
            are_callable = bool(named) and all(map(callable, named.values()))
            if isinstance(base, str) and name not in named and are_callable:
                raise ParameterError(f"baseline: there is no {base!r}; {suggest(base, named)}")
            named = {name: base} | named
        if not named or CONTROL in named:
            raise ParameterError(f"contenders: give at least one, and name none {CONTROL!r}")
        return named

    def _grid(self, cases: Any, given: Axes, parameters: Parameters, fixed: Axes) -> list[Axes]:
        given = {name: value for name, value in given.items() if value is not None}
        shapes, model = (None if x in self.axes else given.pop(x, None) for x in SETS)
        for name in given:
            if not (name in self.axes or self.takes_any):
                choices = [*self.axes, *Parameters.model_fields, *SETS]
                raise ParameterError(f"there is no parameter {name!r}; {suggest(name, choices)}")
        if shapes or model is not None:
            if not (sides := [name for name in "MKN" if name in self.axes or self.takes_any]):
                raise ParameterError(f"shapes: {self.name} has no axis named M, K or N")
            problems = layers(with_model(shapes, model), None, DEFAULT_M[parameters.preset])
            cases = [{name: shape["MKN".index(name)] for name in sides} for shape in problems]
        values = {name: parsed(name, _values, name, value) for name, value in given.items()}
        defaults = {k: v for k, v in self.axes.items() if k not in fixed and v is not None}
        grid = [
            defaults | case | dict(zip(values, point, strict=True))
            for case in cases or [{}]
            for point in itertools.product(*values.values())
        ]
        for name, value in (pair for axes in grid for pair in axes.items()):
            if value is inspect.Parameter.empty:
                raise ParameterError(f"{name}: {self.name} needs it; give one value, or a list")
            if name in RESERVED:
                raise ParameterError(f"{name}: every result has such a column; rename this axis")
        ordered = [{name: one[name] for name in (*self.axes, *one) if name in one} for one in grid]
        return list({repr(axes): axes for axes in ordered}.values())


def _values(name: str, value: Any) -> list[Any]:
    """Text is read as it is typed after `-p`: `1,8,4k`, `0.5 0.9` or `gelu, relu`."""
    if name in ("M", "K", "N"):
        return parsing.sizes(value)
    if isinstance(value, str):
        return [_literal(word) for word in parsing.items(value)]
    if isinstance(value, list | tuple | range | np.ndarray):
        return parsing.items(value.tolist() if isinstance(value, np.ndarray) else value)
    return [value]


def _literal(word: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(word.capitalize())  # numbers, true and false
    with suppress(ValueError):
        return parsing.whole(0)(word)
    return word


def _label(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | int | float | str):
        return value
    inner = getattr(value, "func", value)  # of a partial
    name = getattr(inner, "name", None) or getattr(inner, "__name__", None)
    fallback = type(value).__name__ if callable(value) else str(value).removeprefix("torch.")
    return name if isinstance(name, str) else fallback
