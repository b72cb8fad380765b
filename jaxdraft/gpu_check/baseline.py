"""A baseline: the same drafter's step as one would first write it in PyTorch, on one GPU.

It is no peer's code and has no peer's tuning. Samples have equal lengths and need no packing; attention is
SDPA under a dense mask; products run under bfloat16 autocast; `torch.compile` fuses what it can.

It is run as a script, by a Python that may have nothing but PyTorch, so it imports nothing of jaxdraft.
"""

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_SAMPLES_AT_ONCE = 2


def pytorch(size: SimpleNamespace) -> Iterator[dict[str, Any]]:
    if importlib.util.find_spec("torch") is None:
        yield {"skipped": "this Python has no PyTorch; --torch-python names one that has"}
        return
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    yield {"method": "a plain step under torch.compile, rows resident", "torch": torch.__version__}
    yield {"device": torch.cuda.get_device_name() if device == "cuda" else device}
    with torch.device(device):
        weights, loss = _unrolled_loss(size)
        shape = _SAMPLES_AT_ONCE, size.sample
        states = torch.randn(*shape, 4, size.hidden, dtype=torch.bfloat16)
        token_ids = torch.randint(size.vocab, shape)
    optimizer, loss = torch.optim.AdamW(weights, lr=0, fused=True), torch.compile(loss)
    times = []
    for _ in range(1 + size.timed_steps):
        started = time.perf_counter()
        for _ in range(size.row // token_ids.numel()):
            with torch.autocast(device, torch.bfloat16):
                value = loss(token_ids, states)
            value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last = value.item()  # This waits for the GPU.
        times.append(time.perf_counter() - started)
    yield {"first_step_seconds": times[0], "loss": last}
    yield {"tokens_per_second": size.row / statistics.median(times[1:])}


def _unrolled_loss(size: SimpleNamespace) -> tuple[list[Any], Any]:
    """The trained weights, and the KL summed over the draft steps as a function of a batch."""
    import torch
    from torch import nn
    from torch.nn import functional

    hidden, tokens, wide = size.hidden, size.sample, size.heads * size.head_size
    shapes = {
        "fc": (3 * hidden, hidden),
        "qkv": (2 * hidden, 3 * wide),
        "out": (wide, hidden),
        "gate_up": (hidden, 2 * size.intermediate),
        "down": (size.intermediate, hidden),
        "lm_head": (hidden, size.draft_vocab),
    }
    linear = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
    norm = nn.ModuleDict(
        {name: nn.RMSNorm(hidden) for name in ("0", "1", "2", "token", "state", "mlp", "last")}
    )
    embedding = torch.randn(size.vocab, hidden, dtype=torch.bfloat16)
    teacher_head = torch.randn(size.draft_vocab, hidden, dtype=torch.bfloat16) / hidden**0.5
    frequencies = 1e6 ** -(torch.arange(0, size.head_size, 2) / size.head_size)
    angles = torch.arange(tokens + size.ttt_steps)[:, None] * frequencies
    causal, own = torch.ones(tokens, tokens, dtype=torch.bool).tril(), torch.eye(tokens, dtype=torch.bool)
    masks = [torch.cat([causal, *[own] * step], 1) for step in range(size.ttt_steps)]

    def rotate(vectors: Any, step: int) -> Any:
        (left, right), angle = vectors.chunk(2, -1), angles[step : step + tokens]
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(vectors.dtype)

    def loss(token_ids: Any, states: Any) -> Any:
        teacher_input = functional.rms_norm(states[:, :, 3], (hidden,))
        log_p = functional.linear(teacher_input, teacher_head).float().log_softmax(-1)
        state = linear["fc"](torch.cat([norm[str(n)](states[:, :, n].float()) for n in range(3)], -1))
        keys, values, total = [], [], 0.0
        for step in range(size.ttt_steps):
            embedded = norm["token"](embedding[token_ids.roll(-step, 1)].float())
            projected = linear["qkv"](torch.cat([embedded, norm["state"](state.float())], -1))
            query, key, value = projected.unflatten(-1, (3, size.heads, -1)).permute(2, 0, 3, 1, 4)
            keys.append(rotate(key, step))
            values.append(value)
            attended = functional.scaled_dot_product_attention(
                rotate(query, step), torch.cat(keys, 2), torch.cat(values, 2), masks[step]
            )
            state = state + linear["out"](attended.transpose(1, 2).flatten(2))
            gate, up = linear["gate_up"](norm["mlp"](state.float())).chunk(2, -1)
            state = norm["last"]((state + linear["down"](functional.silu(gate) * up)).float())
            log_q = linear["lm_head"](state)[:, : tokens - step].float().log_softmax(-1)
            total += (log_p[:, step:].exp() * (log_p[:, step:] - log_q)).sum(-1).mean()
        return total

    return [*linear.parameters(), *norm.parameters()], loss


if __name__ == "__main__":
    with Path(sys.argv[2]).open("a") as file:
        for figures in pytorch(SimpleNamespace(**json.loads(sys.argv[1]))):
            print(json.dumps(figures), file=file, flush=True)
