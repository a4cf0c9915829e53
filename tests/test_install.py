"""Fresh installs, used from outside the checkout. Each environment downloads torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from narrowlab.results import store
from narrowlab.runtime import cpp
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]

COMPILE_A_CUDA_KERNEL = """
import torch
from narrowlab.ops.weight_only import cuda
from narrowlab.runtime import nvrtc

plan = cuda.plan_simt(cuda.Problem(8, 64, 64, None, torch.bfloat16), 1, 132)
assert nvrtc.cubin(plan.source, plan.defines, (9, 0)).startswith(b"\\x7fELF")
"""


def call(*command, cwd):
    """With nothing of this checkout on the path, and no kernel already compiled."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"NARROWLAB_CACHE": str(cwd / "cache"), "PIP_COMPILE": "0"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def only_run(reports, study):
    (folder,) = reports.glob(f"{study}-*")
    result = store.read(folder)
    assert result.complete and not [row for row in result.rows if row.status in ("failed", "wrong")]
    assert 'class="finding"' in (folder / store.REPORT_FILE).read_text(encoding="utf-8")
    return result


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_gives_a_report_with_its_native_kernels(source, venv, tmp_path):
    pip, python = venv / "bin" / "pip", venv / "bin" / "python"
    requirement = f"git+{ROOT.as_uri()}"  # what is committed
    if source == "wheel":
        call(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("narrowlab-*.whl")
    call(pip, "uninstall", "--yes", "narrowlab", cwd=tmp_path)
    call(pip, "install", requirement, cwd=tmp_path)
    where = call(python, "-c", "import narrowlab; print(narrowlab.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(venv)

    call(venv / "bin" / "narrowlab", "init", work := tmp_path / "my study", cwd=tmp_path)
    assert {"compare", "micro"} <= {path.stem for path in work.glob("*.ipynb")}
    arguments = "-p", "device", "cpu", "-p", "cache", "warm"
    call(venv / "bin" / "papermill", "codebook.ipynb", "out.ipynb", *arguments, cwd=work)
    kernels = {row.impl for row in only_run(work / "reports", "codebook").select("packed")}
    assert kernels == {f"matmul={cpp.instruction_sets()[0]}"}
    if sys.platform == "linux":
        call(python, "-c", COMPILE_A_CUDA_KERNEL, cwd=work)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba on the PATH")
def test_the_conda_environment_builds_and_runs_the_smoke_preset(tmp_path):
    call("git", "clone", ROOT, clone := tmp_path / "clone", cwd=tmp_path)
    prefix = "--prefix", tmp_path / "env"
    try:
        call("micromamba", "create", "--yes", *prefix, "--file", "environment.yml", cwd=clone)
        command = "papermill", "micro.ipynb", "out.ipynb", "-p", "preset", "smoke"
        call("micromamba", "run", *prefix, *command, cwd=clone / "notebooks")
    finally:
        shutil.rmtree(tmp_path / "env", ignore_errors=True)
    result = only_run(clone / "reports", "micro")
    assert result.select("convrot8") and result.environment["versions"]["python"][:4] == "3.12"
