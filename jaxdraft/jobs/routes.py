"""How much slower a vLLM server writes replies while it gives their states. All of it is an estimate."""

from dataclasses import dataclass

import numpy as np

from jaxdraft.config.plan import PlanSettings
from jaxdraft.devices import gpus
from jaxdraft.drafters.commands import Host
from jaxdraft.features.server.command import Command
from jaxdraft.features.server.launch import tapped_boundaries
from jaxdraft.features.server.words import command_words
from jaxdraft.jobs.resolve import RunPlan

# Each further token wakes further experts. These are Kimi-K2.6's published steps on eight RTX PRO 6000, in
# milliseconds by their tokens. The last one continues the line of the two before it.
_EXPERTS_STEPS = {1: 10.8, 4: 16.7, 8: 22.8, 16: 25.1, 32: 33.4, 64: 42.7, 128: 57.6, 65_536: 15_285}


@dataclass(frozen=True)
class Decoding:
    run: RunPlan[PlanSettings]

    def requests(self, extracting: bool) -> int:
        """That are served at once. The states lie in the cache too, whole on every card."""
        assert self.run.index
        run, cards = self.run, self._cards
        host = Host(run.target, states=len(tapped_boundaries(run.target, run.config.boundaries)) * extracting)
        request_bytes = host.token_bytes(cards, self._fp8) * self.run.index.lengths.mean()
        fitting = int(host.cache_bytes(cards, self._memory) / request_bytes)
        return min(max(fitting, 1), run.settings.concurrency)

    def share_of_rate(self, forced_draft: bool) -> float:
        """Of the plain server's. Before vLLM 0.36 each step also verifies a useless draft token."""
        plain, extracting = self.requests(False), self.requests(True)
        return extracting / plain * self._step_time(plain, 1) / self._step_time(extracting, 1 + forced_draft)

    def _step_time(self, requests: int, tokens_each: int) -> float:
        """In any unit. A dense target reads its weights and the cache once, and multiplies for each token."""
        target, index, rates = self.run.target, self.run.index, gpus.GPUS[self.run.settings.gpu].rates
        assert index and rates
        if target.expert_width:
            return float(np.interp(requests * tokens_each, [*_EXPERTS_STEPS], [*_EXPERTS_STEPS.values()]))
        context = index.lengths.mean() - index.supervised_tokens / len(index.lengths) / 2
        cache = requests * context * Host(target).token_bytes(self._cards, self._fp8)
        weights = target.weight_bytes / self._cards  # and as many operations a token, at two bytes a weight
        return (weights + cache) / rates.memory + requests * tokens_each * weights / rates.bfloat16

    @property
    def _memory(self) -> int:
        return gpus.GPUS[self.run.settings.gpu].memory or 0

    @property
    def _cards(self) -> int:
        """Those that train, unless the target needs more."""
        cards = self.run.settings.devices
        while Host(self.run.target).cache_bytes(cards, self._memory) <= 0:
            cards *= 2
        return cards

    @property
    def _fp8(self) -> bool:
        command = Command(tuple(command_words(self.run.settings.server_command or "vllm")))
        return command.options.get("--kv-cache-dtype", "").startswith("fp8")
