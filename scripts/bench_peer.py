"""Times speculators on a CPU for bench.py, which runs it under the peer's Python.

    bench_peer.py TARGET FAMILY DRAFT_VOCAB_SIZE SAMPLE_LENGTH STEPS ANCHORS SAMPLES_A_ROW SUPERVISED_SHARE

This is its best case there: one sample a row, no padding, and no data loading. Its own `train` command needs
an accelerator, so its model and optimizer run in a bare loop. A sample bears only its share of an update,
as if the peer updated as seldom as jaxdraft does with its longer rows.
"""

import argparse
import json
import resource
import statistics
import sys
import time

import torch
from speculators import SpeculatorModel
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.optimizers import build_optimizers
from transformers import AutoConfig

WARM_UP_STEPS = 2


def main(
    target: str,
    family: str,
    vocab: int,
    tokens: int,
    steps: int,
    anchors: int,
    samples: int,
    supervised: float,
) -> None:
    flags = (
        "--draft-attn-impl sdpa --loss-implementation eager --optimizer adamw --hidden-states-dtype float32"
    )
    flags += f" --speculator-type {family}" + ("" if family == "eagle3" else f" --max-anchors {anchors}")
    settings = TrainConfig.resolve(["--verifier-name-or-path", target, *flags.split()])
    arguments = argparse.Namespace(**settings.flatten())
    config, kind = AutoConfig.from_pretrained(target), SpeculatorModel.registry[family]
    maps = torch.arange(config.vocab_size) < vocab, torch.zeros(vocab, dtype=torch.long)
    t2d, d2t = maps if vocab < config.vocab_size else (None, None)
    model = build_draft_model(arguments, kind, t2d, d2t, vocab).float().train()
    (optimizer,) = build_optimizers(model, arguments)
    row = kind.get_trainer_kwargs(**vars(arguments))[0] | {
        "hidden_states": torch.randn(1, tokens, 3 * config.hidden_size),
        "verifier_last_hidden_states": torch.randn(1, tokens, config.hidden_size),
        "input_ids": torch.randint(config.vocab_size, (1, tokens)),
        "document_ids": torch.zeros(1, tokens, dtype=torch.long),
        "loss_mask": torch.arange(tokens)[None] >= tokens * (1 - supervised),
    }
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(**row)[1].backward()
        middle = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        seconds.append(middle - start + (time.perf_counter() - middle) / samples)
    rate = tokens / statistics.median(seconds[WARM_UP_STEPS:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"tokens_per_second": rate, "peak_memory_gib": peak}))


if __name__ == "__main__":
    target, family, *sizes, supervised = sys.argv[1:]
    vocab, tokens, steps, anchors, samples = map(int, sizes)
    main(target, family, vocab, tokens, steps, anchors, samples, float(supervised))
