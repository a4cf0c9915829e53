"""Held-out KL and CPU seconds of our calibration, and of llm-compressor's GPTQ on the same tokens.

    python -m venv peer && peer/bin/pip install llmcompressor==0.15.0
    python tools/calibration_quality.py peer/bin/python out w4a16 int4g64 4.5 4

A number is a recipe of that many bits. The peer's weights and the recipes are kept in the folder.
"""

import subprocess
import time
from pathlib import Path
from typing import Any

import torch
import typer
from torch import nn

import narrowlab as nl
from narrowlab.bench.models.parameters import SMOLLM, Parameters
from narrowlab.bench.models.preflight import prepare
from narrowlab.bench.models.task import Task
from narrowlab.bench.pipelines.variants import twin
from narrowlab.convert.calibration.batches import Call
from narrowlab.studies.model import run

BATCHES, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 8, 8192, 4096


def peer(python: Path, model: str, task: Task, folder: Path) -> tuple[nn.Module, float]:
    batches = [call.kwargs["input_ids"] for call in task.calibrating]
    if not (saved := folder / "peer.pt").is_file():
        torch.save(batches, tokens := folder / "tokens.pt")
        script = Path(__file__).with_name("llm_compressor_gptq.py")
        subprocess.run(
            [python, script, model, tokens, saved], check=True, stdout=subprocess.DEVNULL
        )
    theirs, quantized = torch.load(saved), twin(task.dense)
    quantized.load_state_dict(theirs["weights"], assign=True)
    torch.testing.assert_close(
        quantized(batches[0][:1]).logits, theirs["logits"], atol=1e-3, rtol=0
    )
    return quantized, theirs["seconds"]


def main(
    python: Path, folder: Path, contenders: list[str], model: str = SMOLLM, text: Path | None = None
) -> None:
    given: dict[str, Any] = {"preset": "full", "device": "cpu", "model": model, "inputs": text}
    folder.mkdir(parents=True, exist_ok=True)
    budgets = [one for one in contenders if one[0].isdigit()]
    if budgets and not (folder / "study").is_dir():  # chosen on the text's first tokens
        quick = {"calibrate": False, "iterations": 1, "warmup": 0, "cache": "warm"}
        run(Parameters.resolve(**given, **quick, budget=budgets, out=folder / "study"))
    wanted = CALIBRATION_TOKENS + HELD_OUT_TOKENS
    setup = prepare(Parameters.resolve(**given, calibration_tokens=wanted))
    task = setup.load()
    task.calibrating, rest = task.calibrating[:BATCHES], task.calibrating[BATCHES:]
    windows = [window for call in rest for window in call.kwargs["input_ids"].split(1)]
    if sum(map(torch.numel, windows)) < HELD_OUT_TOKENS:
        raise typer.BadParameter("the text is too short", param_hint="--text")
    task.held_out = [Call((), {"input_ids": window}) for window in windows]

    quantized, peer_s = peer(python, model, task, folder)
    peer_kl = task.judge(quantized).metrics["kl_nats"]
    print(f"GPTQ NVFP4A16: KL {peer_kl:.4f} in {peer_s:.0f} s", flush=True)
    for name in contenders:
        recipe = folder / "study" / f"recipe-{name}-bits.json"
        format = recipe if name in budgets else dict.fromkeys(setup.layers, name)
        start = time.process_time()
        quantized = nl.quantize(twin(task.dense), format, calibration=task.calibrating)
        seconds, nearest = time.process_time() - start, nl.quantize(twin(task.dense), format)
        kl, nearest_kl = (task.judge(one).metrics["kl_nats"] for one in (quantized, nearest))
        shares = f"{kl / peer_kl:.2f} of the peer's KL in {seconds / peer_s:.2f} of its time"
        print(
            f"{name}: KL {kl:.4f} in {seconds:.0f} s, {shares}; nearest {nearest_kl:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
