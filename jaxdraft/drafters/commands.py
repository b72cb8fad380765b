"""The one place that makes a command to start an engine, with the flags that the target needs."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from jaxdraft import console
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.models.architecture import LayerConfig, TargetConfig

VLLM, SGLANG = "vLLM", "SGLang"
OLD_VLLM = "vLLM 0.32"  # for what 0.36 has mended
_PROGRAMS = {VLLM: "vllm serve", SGLANG: "python -m sglang.launch_server --model-path"}

_CARD_BYTES = 95 * 2**30  # of a card of 96 GB
# For activations, CUDA graphs and collectives. It gives Kimi's published FP8 cache of 480,000 tokens.
_RESERVED_BYTES = 10.4 * 2**30
# vLLM 0.32 takes only 92% of a card, which leaves less. A command must start in either version.
_OLD_CARD_BYTES = _CARD_BYTES - 3.2 * 2**30
_LEAST_TOKENS = 16_384

# Architectures whose code hands no states to a drafter.
_IN_NEITHER = ("DeciLM", "Ernie4_5_Moe", "Exaone4", "Glm4", "Mixtral")
NEVER_IN_SGLANG = (*_IN_NEITHER, "Exaone", "Gemma", "Gemma2", "Granite", "GraniteMoe", "MiMo", "Olmoe")
_WITHOUT_TAPS = {
    VLLM: (*_IN_NEITHER, "ExaoneMoe", "ExaoneMoE", "Gemma3", "Glm4Moe", "Glm4MoeLite"),
    OLD_VLLM: ("Exaone", "Gemma", "GraniteMoe", "Olmoe", "Qwen2Moe"),
    SGLANG: (*NEVER_IN_SGLANG, "KimiLinear", "NemotronH"),
}
_VERSIONS = {VLLM: "in versions 0.32 and 0.36, ", OLD_VLLM: "", SGLANG: "in version 1.0.1, "}


@dataclass(frozen=True)
class Host:
    """The cards that serve a target. Beside its cache they hold a drafter's, or so many `states` a token."""

    target: TargetConfig
    drafter: DrafterConfig | None = None
    states: int = 0

    def command(self, engine: str, *lines: str) -> console.Lines:
        words = [_PROGRAMS[engine], quoted(self.target.name)]
        if self.cards > 1:
            words.append(f"--tensor-parallel-size {self.cards}")
        if self.target.remote_code:
            words.append("--trust-remote-code")
        # vLLM does not start unless one request of the whole context fits. SGLang lowers the limit itself.
        if engine == VLLM and (self._is_large or self.states):
            words.append("--max-model-len auto")
        *continued, last = [" ".join(words), *(f"  {line}" for line in lines)]
        return console.Lines(*(f"{line} \\" for line in continued), last)

    def remarks(self) -> list[str]:
        old = [
            f"{OLD_VLLM} would {problem}" for problem in without_taps(OLD_VLLM, self.target) if self.states
        ]
        if not self._is_large:
            return old
        hosts = ", on several hosts that need the engine's own flags too" if self.cards > 8 else ""
        plain, fp8 = (
            round(self._tokens(self.cards, _CARD_BYTES, each) / 5000) * 5000 for each in (False, True)
        )
        narrower = f", or {fp8:,} with --kv-cache-dtype fp8" if fp8 > plain else ""
        return [
            *old,
            f"This is sized for {self.cards} x 96 GB{hosts}. By an estimate from the target's config, its "
            f"weights take {console.format_bytes(self.target.weight_bytes)}, and vLLM 0.36 then holds about "
            f"{plain:,} tokens for all requests together{narrower}. Version 0.32 holds fewer.",
        ]

    @property
    def cards(self) -> int:
        cards = 1
        while cards < 64 and self._tokens(cards) < min(_LEAST_TOKENS, self.target.max_positions):
            cards *= 2
        return cards

    @property
    def _is_large(self) -> bool:
        return self.cards > 1 or self._tokens(1) < self.target.max_positions

    def cache_bytes(self, cards: int, card_memory: float = _CARD_BYTES) -> float:
        """What vLLM 0.36 has left for the cache, on each card."""
        return card_memory - _RESERVED_BYTES - self.target.weight_bytes / cards

    def token_bytes(self, cards: int, fp8: bool = False) -> int:
        """In each card's cache. Every card holds the states whole, and in 16 bits."""
        target, drafter = self.target, self.drafter
        each = 1 if fp8 or target.fp8_cache else 2
        layer, states = each * _cached_values(target.layer, cards), 2 * self.states * target.layer.hidden_size
        if states and 0 < target.cached_layers < target.num_layers:
            # Beside sliding or linear layers, states take whole blocks, with a page for each full layer.
            states = target.cached_layers * layer * 2 ** max(math.ceil(math.log2(states / layer)), 0)
        own = each * drafter.num_layers * _cached_values(drafter.layer, cards) if drafter else 0
        return max(target.cached_layers * layer + states + own, 1)

    def _tokens(self, cards: int, card_memory: float = _OLD_CARD_BYTES, fp8: bool = False) -> int:
        return int(self.cache_bytes(cards, card_memory) / self.token_bytes(cards, fp8))


def _cached_values(layer: LayerConfig, cards: int) -> int:
    """For one token on one card. Cards divide the key heads between them, but not MLA's latent."""
    if layer.latent:
        return layer.latent.kv_lora_rank + layer.latent.qk_rope_head_dim
    return 2 * max(layer.num_kv_heads // cards, 1) * layer.head_dim


def without_taps(engine: str, target: TargetConfig, untapped: tuple[str, ...] = ()) -> Iterator[str]:
    """Each problem is what follows "vLLM would" or "SGLang would" in a warning. `untapped` are the
    architectures, for a family that has other ones than EAGLE-3."""
    for name in target.architectures[:1]:
        if name.removesuffix("ForCausalLM") in (untapped or _WITHOUT_TAPS[engine]):
            yield f"not start: {_VERSIONS[engine]}its code for {name} hands out no hidden states."


def is_tapped(target: TargetConfig) -> bool:
    return not (any(without_taps(VLLM, target)) and any(without_taps(SGLANG, target)))


def untapped_in_vllm(target: TargetConfig, boundaries: tuple[int, ...]) -> Iterator[str]:
    yield from without_taps(VLLM, target)
    # Its DeepSeek code adds a residual, and there is none before the first layer.
    if 0 in boundaries and target.model_type in ("deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25"):
        yield "crash on boundary 0 of a Kimi or DeepSeek target. Start --target-layer-ids at 2."
    if target.num_layers in boundaries and target.model_type in ("deepseek_v32", "glm_moe_dsa"):
        yield f"not tap boundary {target.num_layers}, this target's last: its code skips it."


def quoted(word: str) -> str:
    """For a shell, on one line. A word with control characters takes the quoting of bash and zsh."""
    if console.printable(word) == word:
        return shlex.quote(word)
    plain = {*range(32, 127)} - {*b"'\\"}
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
