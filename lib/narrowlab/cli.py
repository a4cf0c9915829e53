"""The `narrowlab` command. Heavy imports wait inside the commands that need them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from narrowlab.results import store
from narrowlab.results.atomic import write_text
from narrowlab.runtime.paths import bundled

app = typer.Typer(
    help="A workbench for low-precision inference.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    study: Annotated[str, typer.Argument(help="A study's name, or a notebook of your own.")],
) -> None:
    """Run a notebook, with -p NAME VALUE or -f FILE: narrowlab run micro -p M 4096."""
    from narrowlab import batch

    with _plain_errors():
        notebook, given = batch.find(study), batch.parameters(context.args)
        batch.check(notebook, given)
        folders, failure = batch.execute(notebook, given)
        reports = list(map(batch.finish, folders))
    for folder, drawn in zip(folders, reports, strict=True):
        typer.echo(repr(drawn))
        result, another = drawn.result, " and another out" * bool(given.get("out"))
        if not result.complete:
            typer.echo(f"To go on from there, add -p resume {shlex.quote(str(folder))}{another}")
            failure = failure or "the run stopped early"
        elif {one.contender for one in result.select()} <= result.yardsticks:
            reasons = [row.reason for row in result.rows if row.status == "skipped"]
            for reason in dict.fromkeys(reasons):
                typer.echo(f"Skipped: {reason}")
            if result.faults:
                failure = failure or f"nothing was measured beside {result.baseline}"
    if failure:
        typer.echo(f"error: {failure}", err=True)
    raise typer.Exit(1 if failure else 0)


@app.command()
def report(
    source: Annotated[
        Path, typer.Argument(help="A run's folder or result.json, or an executed notebook.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The HTML file; by default beside SOURCE.")
    ] = None,
    code: Annotated[bool, typer.Option(help="Show a notebook's code as well.")] = False,
) -> None:
    """Draw a stored run, or export a notebook, as one HTML file that works offline."""
    with _plain_errors():
        _check_html(out)
        if source.suffix.lower() == ".ipynb":
            from narrowlab.views.notebook import export

            export(source, target := out or source.with_suffix(".html"), with_code=code)
        else:
            from narrowlab.views.report import draw

            target = out or store.result_path(source).with_name(store.REPORT_FILE)
            draw(store.read(source)).save(target)
    typer.echo(target)


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(help="The earlier run's folder or result.json.")],
    after: Annotated[Path, typer.Argument(help="The later one's.")],
    threshold: Annotated[str, typer.Option(help="Changes within this are the same.")] = "5%",
    out: Annotated[Path | None, typer.Option(help="Also draw it, as this HTML file.")] = None,
) -> None:
    """Say what got slower, less accurate or larger. Exits with 1 on such a regression."""
    from narrowlab.results import comparison
    from narrowlab.views.compare import as_text, draw

    with _plain_errors():
        _check_html(out)
        if out and out.name == store.REPORT_FILE and out.with_name(store.RESULT_FILE).exists():
            raise ValueError(f"--out: {out} is a run's own report; name another file")
        margin = comparison.parse_threshold(threshold)
        compared = comparison.of_runs(before, after, margin)
        if out:
            draw(compared).save(out)
        typer.echo(as_text(compared))
    raise typer.Exit(1 if compared.regressed else 0)


@app.command()
def index(
    folder: Annotated[Path | None, typer.Argument(help="By default, reports/.")] = None,
) -> None:
    """Write index.html: every run under FOLDER, with its finding and a link to its report."""
    from narrowlab.views.index import write_index

    with _plain_errors():
        typer.echo(write_index(folder or store.reports_root()))


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Made if it does not exist.")]) -> None:
    """Copy the notebooks into FOLDER, keeping any that are there. Runs go to its reports/."""
    with _plain_errors():
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file; name a folder")
        for source in sorted(bundled("notebooks").glob("*.ipynb")):
            if source.name.startswith("out"):  # papermill's output, in a checkout
                continue
            if not (target := folder / source.name).exists():
                write_text(target, source.read_text(encoding="utf-8"))
                typer.echo(f"wrote {target}")
            else:
                edited = target.read_bytes() != source.read_bytes()
                typer.echo(f"kept  {target}" + ", which differs from this version's" * edited)
        write_text(
            folder / store.WORKSPACE_MARK, "Runs started in this folder go to its reports/.\n"
        )
    typer.echo(f"Next: cd {shlex.quote(str(folder))} && jupyter lab start.ipynb")


@app.command()
def doctor(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")] = "auto",
    build: Annotated[
        bool, typer.Option(help="Also try formats that compile an extension.")
    ] = False,
) -> None:
    """Show versions, the device, and which kernels and formats work here, or why not."""
    import torch

    from narrowlab.bench.doctor import examine
    from narrowlab.bench.parameters.common import parse_device

    with _plain_errors():
        chosen = torch.device(parse_device(device))
    for heading, lines in examine(chosen, build):
        typer.secho(heading, bold=True)
        for name, verdict in lines:
            typer.echo(f"  {name:<38} {verdict}")


def _check_html(out: Path | None) -> None:
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out must name an .html file, not {out}")


if __name__ == "__main__":
    app()
