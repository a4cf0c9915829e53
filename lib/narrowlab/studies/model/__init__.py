"""Which format for my model?"""

from functools import partial
from pathlib import Path

from narrowlab.bench.extras import require
from narrowlab.bench.models.parameters import Parameters
from narrowlab.bench.models.preflight import Setup, prepare
from narrowlab.bench.runner import Case, Entry, run_study
from narrowlab.convert.recipe import Recipe
from narrowlab.results import layerwise, store
from narrowlab.results.layerwise import ASSIGNMENT, QUALITY, RECIPE, SENSITIVITY, WHOLE_MODEL
from narrowlab.results.schema import CONTROL, Result
from narrowlab.views.report import Report

__all__ = ["Parameters", "run"]


def run(parameters: Parameters) -> Report:
    """Leaves a recipe for each budget beside the report."""
    cases = []
    if not parameters.replay:
        require("model")
        from narrowlab.studies.model.bench import Bench

        out = (parameters.out or store.fresh_name("model")).absolute()  # the bench looks there
        parameters = parameters.model_copy(update={"out": out})
        setup, labels = prepare(parameters), {"model": parameters.stored()["model"]}
        cases.append(Case(labels, parameters, _entries(setup), partial(Bench, setup)))
    report = run_study("model", parameters, cases)
    assert report.path
    _write_recipes(report.result, report.path.parent)
    return report


def _entries(setup: Setup) -> list[Entry]:
    """Every recipe is fixed before any held-out input is seen."""
    uniform = list(setup.parameters.contenders)
    recipes = [f"{RECIPE}{budget}" for budget in setup.parameters.budget]
    return [
        *(Entry(name, SENSITIVITY, timed=False) for name in uniform),
        *(Entry(name, ASSIGNMENT, timed=False) for name in recipes),
        *(Entry(name, QUALITY, timed=False) for name in uniform + recipes),
        *(Entry(name, {}, passes=(WHOLE_MODEL,)) for name in (*uniform, *recipes, CONTROL)),
        *(
            Entry(name, {"pass": layerwise.layer_pass(k, n)}, every_clock=False)
            for n, k in setup.timed
            for name in uniform
        ),
    ]


def _write_recipes(result: Result, folder: Path) -> None:
    formats = result.parameters["formats"]
    for row in result.select(mode=ASSIGNMENT):
        notes = {"model": row.case["model"], "budget": row.contender.removeprefix(RECIPE)}
        layers = {layer: formats[int(index)] for layer, (index,) in row.series.items()}
        path = folder / layerwise.recipe_file(row.contender)
        Recipe.model_validate(notes | {"layers": layers}).write(path)
        print(f"Recipe: {path}")
