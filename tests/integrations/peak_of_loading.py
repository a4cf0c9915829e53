"""For test_pretrained.py: the memory that quantizing while loading takes, in a new process.

For each format and folder it prints the peak of anonymous memory and the quantized bytes. The
pages of the mapped file are the system's cache, which it takes back at need, and do not count.
"""

import ctypes
import gc
import re
import sys
import threading
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from narrowlab.integrations.transformers import NarrowlabConfig
from narrowlab.nn.owner import quantized_layers
from narrowlab.nn.storage import stored_bytes

formats, small, *folders = sys.argv[1:]


def load(path, format):
    config = NarrowlabConfig(format, embeddings=True)
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.bfloat16, quantization_config=config
    )


def resident():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watch():
    while True:
        samples.append(resident())
        time.sleep(0.0005)


def measure(folder, format):
    load(small, format)  # imports and tables
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the load would reuse pages that are counted already
    samples[:] = [before := resident()]
    layers = quantized_layers(load(folder, format)).values()
    size = stored_bytes(one for layer in layers for one in layer.parameters())
    print(format, Path(folder).name, max(samples) - before, size, flush=True)


samples = []
threading.Thread(target=watch, daemon=True).start()
for format in formats.split(","):
    for folder in folders:
        measure(folder, format)
