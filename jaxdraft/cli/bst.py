"""`jaxdraft bst`."""

import json
import math

from jaxdraft.config.bst import BstSettings
from jaxdraft.optim.bst import Budget, scale_budget, warn_if_not_covered


def main(settings: BstSettings) -> None:
    warn_if_not_covered(settings.optimizer)
    base = Budget(settings.base_tokens, settings.base_tokens_per_step, settings.base_lr)
    scaled = scale_budget(base, settings.tokens, multiple_of=settings.multiple_of, **settings.ratios)
    batch, steps = scaled.tokens_per_step, math.ceil(settings.tokens / scaled.tokens_per_step)
    if settings.json:
        print(json.dumps({"tokens_per_step": batch, "lr": scaled.lr, "steps": steps}))
        return
    lr = f"{scaled.lr:.4g}"
    print(f"For {settings.tokens:,.0f} tokens, in {steps:,} steps: --tokens-per-step {batch} --lr {lr}")
    if settings.tokens > base.tokens:
        print(f"Or after the base settings: --stages {base.tokens:.0f}:tokens_per_step={batch},lr={lr}")
