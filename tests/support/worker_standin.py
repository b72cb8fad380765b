"""A Python for --target-python that runs the real protocol around a small NumPy model, with no PyTorch.

The target's folder says in standin.json how the model behaves, and gets a log of the batches that it is sent.
"""

import json
import os
import pickle
import runpy
import shlex
import signal
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

USUAL = {
    **{"embedding": "model.embed_tokens.weight", "head": "lm_head.weight", "norm": "model.norm.weight"},
    **{"offset": 0, "scale": 1, "cap": 0, "centres": False, "bias": 0, "power": 1, "reads_padding": False},
    **{"most_tokens": 10**9, "fault": None, "after": 0},
}


def write_python(folder):
    (folder / "packages").mkdir(parents=True)
    (folder / "packages" / "torch.py").touch()
    words = ["env", f"PYTHONPATH={folder / 'packages'}", sys.executable, "-P", __file__]
    (python := folder / "python").write_text(f'#!/bin/sh\necho Welcome\n{shlex.join(words)} "$@"\n')
    python.chmod(0o755)
    return python


def behave(target, **changes):
    (Path(target) / "standin.json").write_text(json.dumps(changes))


def logged(target, request):
    path = Path(target) / "standin.log"
    entries = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [value for name, value in entries if name == request]


def sent(array):
    return "float32", array.shape, pickle.PickleBuffer(np.ascontiguousarray(array, np.float32))


class Target:
    devices = ("cpu",)

    def __init__(self, name, dtype="auto", trust_remote_code=False):
        self.folder = Path(name)
        told = self.folder / "standin.json"
        vars(self).update(USUAL | (json.loads(told.read_text()) if told.exists() else {}))
        self.weights, self.served = load_file(self.folder / "model.safetensors"), 0
        self.log("load", {"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")})
        if self.fault == "remote code" and not trust_remote_code:
            raise ValueError("Please pass the argument `trust_remote_code=True`.")

    def log(self, request, value):
        with (self.folder / "standin.log").open("a") as file:
            print(json.dumps([request, value]), file=file)

    def state(self, tokens, boundary):
        embedded = self.weights[self.embedding][tokens]
        return 8 * (embedded + embedded.cumsum(0) / np.arange(1, len(tokens) + 1)[:, None] * boundary / 4)

    def normed(self, state):
        state = state - self.centres * state.mean(-1, keepdims=True)
        return (
            state
            / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-5)
            * (self.weights[self.norm] + self.offset)
        )

    def products(self, state):
        return self.normed(state) @ self.weights[self.head].T + self.bias

    def logits(self, state):
        scaled = self.scale * self.products(state) ** self.power
        return self.cap * np.tanh(scaled / self.cap) if self.cap else scaled

    def trace(self, token_ids, num_layers, hidden_size):
        last = self.state(token_ids, num_layers)
        made_up = 1024 * np.stack(
            [np.zeros(hidden_size), np.ones(hidden_size), (-1) ** np.arange(hidden_size)]
        )
        shown = {
            "embeddings": self.weights[self.embedding][token_ids],
            "last_state": last,
            "tapped": last[None, :, None] + (self.fault == "not causal"),
            "normed": self.normed(last),
            "head_input": self.normed(last),
            "products": self.products(last),
            "logits": self.logits(last),
            "norm_of_zero_level_and_zigzag": self.normed(made_up),
            "scale_and_cap": np.array([self.scale, self.cap]),
        }
        return {name: sent(array) for name, array in shown.items()}

    def states(self, rows, boundaries):
        width = self.begin("states", rows)
        padded = (row + [0] * (width - len(row)) for row in rows)
        return sent(np.array([np.stack([self.state(row, b) for b in boundaries], 1) for row in padded]))

    def replies(self, rows, written, draws, ends, sampling):
        self.begin("replies", rows, len(draws[0]))
        for row, uniforms in zip(rows, draws, strict=True):
            for uniform in uniforms:
                logits = self.logits(self.state(row, 8)[-1])
                sums = np.exp((logits - logits.max()) / (sampling["temperature"] or 1e-9)).cumsum()
                row.append(int((sums < uniform * sums[-1]).sum()))
        return [row[-len(draws[0]) :] for row in rows]

    def alone_and_padded(self, token_ids):
        return [sent(np.ones((1, 4))), sent(np.ones((1, 4)) + self.reads_padding)]

    def begin(self, request, rows, steps=0):
        os.write(1, b"\x00\xff A model may print anything.\x1b[2J\n")
        width, self.served = max(map(len, rows)), self.served + 1
        if len(rows) * (width + steps) > self.most_tokens:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        self.log(request, [len(row) for row in rows])
        if self.served > self.after:
            if self.fault == "killed":
                os.killpg(0, signal.SIGKILL)
            if self.fault == "raises":
                raise KeyError("no such expert")
            if self.fault == "exits":
                print("Segmentation fault in a kernel", file=sys.stderr, flush=True)
                os._exit(7)
            if self.fault == "hangs":
                time.sleep(600)
        return width


if __name__ == "__main__":
    runpy.run_path(sys.argv[-2])["serve"](int(sys.argv[-1]), Path(__file__))
