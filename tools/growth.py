"""How much longer drawing, planning and storing take at ten times the usual size."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import nn

import narrowlab as nl
from narrowlab.results import comparison, store
from narrowlab.results.journal import Journal
from narrowlab.results.schema import Result, Row
from narrowlab.views import compare
from narrowlab.views.report import draw

REFERENCE = Path(__file__).resolve().parents[1] / "reports" / "reference"
ROUNDS, LAYERS = 5, 300
Work = Callable[[Path], object]


def repeated(study: str, times: int) -> Result:
    """A stored run with its cases `times` over, each at another M and with samples of its own."""
    result, generator = store.read(REFERENCE / study), np.random.default_rng(0)

    def again(row: Row, at: int) -> Row:
        samples = row.samples_us * generator.normal(1, 0.001, len(row.samples_us))
        case = row.case | {"M": int(row.case["M"]) + 10_000 * at}
        return row.model_copy(update={"case": case, "samples_us": samples.round(3).tolist()})

    rows = [again(row, at) for at in range(times) for row in result.rows]
    return result.model_copy(update={"rows": rows})


def drawing(study: str, times: int) -> tuple[int, Work]:
    result = repeated(study, times)
    return len(result.rows), lambda folder: draw(result).save(folder / "report.html")


def comparing(study: str, times: int) -> tuple[int, Work]:
    result = repeated(study, times)

    def work(folder: Path) -> None:
        compare.draw(comparison.compare(result, result)).save(folder / "report.html")

    return len(result.rows), work


def storing(study: str, times: int) -> tuple[int, Work]:
    """As the runner does, but saving after every single row."""
    whole = repeated(study, times)

    def work(folder: Path) -> None:
        result = whole.model_copy(update={"rows": [], "complete": False})
        journal = Journal(result, store.start(result, folder))
        for row in whole.rows:
            result.rows.append(row)
            journal.save()
        store.write(result, folder)

    return len(whole.rows), work


def planning(pattern: str, times: int) -> tuple[int, Work]:
    """With a mapping that has a key for each layer."""
    count = LAYERS * times
    blocks = (nn.ModuleDict({"up": nn.Linear(256, 256, device="meta")}) for _ in range(count))
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    mapping = {pattern.replace("N", str(at)): "convrot8" for at in range(count)}
    return count, lambda _: nl.plan(model, mapping)


def seconds(work: Work) -> float:
    """Of this process on a CPU, which other load on the machine hardly changes."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        work(Path(folder))
        return time.process_time() - start


def main() -> None:
    tasks = [(drawing, "micro"), (drawing, "ffn"), (comparing, "micro"), (storing, "ffn")]
    for task, what in [*tasks, (planning, "blocks.N.up"), (planning, "blocks.N.*")]:
        (few, small), (many, large) = task(what, 1), task(what, 10)
        seconds(small)  # for its imports
        pairs = [(seconds(small), seconds(large)) for _ in range(ROUNDS)]
        usual, tenfold = map(statistics.median, zip(*pairs, strict=True))
        sizes = f"{few:>4} in {usual:.3f} s, {many:>5} in {tenfold:.3f} s"
        print(f"{task.__name__:<10}{what:<13}{sizes}: {tenfold / usual:.1f}×", flush=True)


if __name__ == "__main__":
    main()
