"""Run by PyTorch's Python: MODEL_FILE CASES. Prints the worker's probabilities for each case, as JSON."""

import json
import runpy
import sys

import torch

model = runpy.run_path(sys.argv[1])
shares = []
for logits, tokens, real, replied, sampling in json.loads(sys.argv[2]):
    penalized = model["penalized"](
        *(torch.tensor([row]) for row in (logits, tokens, real, replied)), sampling
    )
    weights = model["truncated"](penalized, sampling)[0]
    shares.append((weights / weights.sum()).tolist())
print(json.dumps(shares))
