"""Serving a drafter with vLLM 0.32 and 0.36 or SGLang 1.0.1: their commands, the GPUs that those need, and
where an engine would misread or refuse a drafter of any family."""

import json
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from jaxdraft import console
from jaxdraft.decode.speedup import SCHEDULE_KEY
from jaxdraft.drafters.config import EMBEDDING, LM_HEAD, DrafterConfig
from jaxdraft.models.architecture import LayerConfig, TargetConfig
from jaxdraft.ops.rope import Rope

ExportFormat = Literal["hf", "speculators"]

# The key that marks jaxdraft's own exports, and names their target.
STAMP = "jaxdraft"
STAMP_VERSION = 1
# The weights that an engine may take from the target, and the stamp's key that lists those that differ.
SHARED_WEIGHTS = {EMBEDDING: "embedding", LM_HEAD: "output layer"}
OWN_WEIGHTS = "own_weights"

VLLM, SGLANG, SPECULATORS, LLAMA_CPP = "vLLM", "SGLang", "speculators", "llama.cpp"
OLD_VLLM = "vLLM 0.32"  # for what 0.36 has fixed
_PROGRAMS = {VLLM: "vllm serve", SGLANG: "python -m sglang.launch_server --model-path"}

_GPU_BYTES = 95 * 2**30  # of a GPU of 96 GB
# For activations, CUDA graphs and collectives. It gives Kimi's published FP8 cache of 480,000 tokens.
_RESERVED_BYTES = 10.4 * 2**30
# vLLM 0.32 takes only 92% of a GPU, which leaves less. A command must start in either version.
_OLD_GPU_BYTES = _GPU_BYTES - 3.2 * 2**30
_LEAST_TOKENS = 16_384

# Architectures whose code hands no states to a drafter.
_IN_NEITHER = ("DeciLM", "Ernie4_5_Moe", "Exaone4", "Glm4", "Mixtral")
NEVER_IN_SGLANG = (*_IN_NEITHER, "Exaone", "Gemma", "Gemma2", "Granite", "GraniteMoe", "MiMo", "Olmoe")
_WITHOUT_TAPS = {
    VLLM: (*_IN_NEITHER, "ExaoneMoe", "ExaoneMoE", "Gemma3", "Glm4Moe", "Glm4MoeLite"),
    OLD_VLLM: ("Exaone", "Gemma", "GraniteMoe", "Olmoe", "Qwen2Moe"),
    SGLANG: (*NEVER_IN_SGLANG, "KimiLinear", "NemotronH"),
}
# The targets that SGLang runs with its DeepSeek code, by how their architecture's name starts.
_DEEPSEEK_FAMILY = ("DeepseekV2", "DeepseekV3", "KimiK25", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge")
_VERSIONS = {VLLM: "in versions 0.32 and 0.36, ", OLD_VLLM: "", SGLANG: "in version 1.0.1, "}


@dataclass(frozen=True)
class Host:
    """The GPUs that serve a target. Beside its cache they hold a drafter's, or so many `states` a token."""

    target: TargetConfig
    drafter: DrafterConfig | None = None
    states: int = 0

    def command(self, engine: str, *lines: str) -> console.Lines:
        words = [_PROGRAMS[engine], quoted(self.target.name)]
        if self.gpus > 1:
            words.append(f"--tensor-parallel-size {self.gpus}")
        if self.target.remote_code:
            words.append("--trust-remote-code")
        # vLLM does not start unless one request of the whole context fits. SGLang lowers the limit itself.
        if engine == VLLM and (self._is_large or self.states):
            words.append("--max-model-len auto")
        *continued, last = [" ".join(words), *(f"  {line}" for line in lines)]
        return console.Lines(*(f"{line} \\" for line in continued), last)

    def remarks(self) -> list[str]:
        old = [
            f"{OLD_VLLM} would {problem}" for problem in _without_taps(OLD_VLLM, self.target) if self.states
        ]
        if not self._is_large:
            return old
        hosts = ", on several hosts that need the engine's own flags too" if self.gpus > 8 else ""
        plain, fp8 = (
            round(self._tokens(self.gpus, _GPU_BYTES, each) / 5000) * 5000 for each in (False, True)
        )
        narrower = f", or {fp8:,} with --kv-cache-dtype fp8" if fp8 > plain else ""
        return [
            *old,
            f"This is sized for {self.gpus} x 96 GB{hosts}. By an estimate from the target's config, its "
            f"weights take {console.format_bytes(self.target.weight_bytes)}, and vLLM 0.36 then holds about "
            f"{plain:,} tokens for all requests together{narrower}. Version 0.32 holds fewer.",
        ]

    @property
    def gpus(self) -> int:
        gpus = 1
        while gpus < 64 and self._tokens(gpus) < min(_LEAST_TOKENS, self.target.max_positions):
            gpus *= 2
        return gpus

    @property
    def _is_large(self) -> bool:
        return self.gpus > 1 or self._tokens(1) < self.target.max_positions

    def cache_bytes(self, gpus: int, gpu_memory: float = _GPU_BYTES) -> float:
        """What vLLM 0.36 has left for the cache, on each GPU."""
        return gpu_memory - _RESERVED_BYTES - self.target.weight_bytes / gpus

    def token_bytes(self, gpus: int, fp8: bool = False) -> int:
        """In each GPU's cache. Every GPU holds the states whole, and in 16 bits."""
        target, drafter = self.target, self.drafter
        each = 1 if fp8 or target.fp8_cache else 2
        layer, states = each * _cached_values(target.layer, gpus), 2 * self.states * target.layer.hidden_size
        if states and 0 < target.cached_layers < target.num_layers:
            # Beside sliding or linear layers, states take whole blocks, with a page for each full layer.
            states = target.cached_layers * layer * 2 ** max(math.ceil(math.log2(states / layer)), 0)
        own = each * drafter.num_layers * _cached_values(drafter.layer, gpus) if drafter else 0
        return max(target.cached_layers * layer + states + own, 1)

    def _tokens(self, gpus: int, gpu_memory: float = _OLD_GPU_BYTES, fp8: bool = False) -> int:
        return int(self.cache_bytes(gpus, gpu_memory) / self.token_bytes(gpus, fp8))


class Fault(NamedTuple):
    engines: tuple[str, ...]
    problem: str  # what follows "X would"
    formats: tuple[ExportFormat, ...] = ("hf", "speculators")


@dataclass
class Serving:
    """How engines would serve one drafter. `of` gives what holds for any family, which adds its own."""

    host: Host
    flags: dict[str, list[str]]  # by engine, the lines that its command needs
    faults: list[Fault]
    speculative: dict[str, Any]  # what vLLM's first line holds
    reminders: dict[str, str] = field(default_factory=dict)  # by engine, of a flag that its command must keep
    sglang_formats: tuple[ExportFormat, ...] = ("hf",)

    @classmethod
    def of(
        cls,
        config: DrafterConfig,
        target: TargetConfig,
        path: str,
        tokens: int,
        untapped: tuple[str, ...] = (),
    ) -> Self:
        """`untapped` are the architectures whose states SGLang cannot give this family, if not EAGLE-3's."""
        speculative = {"method": config.method, "model": path, "num_speculative_tokens": tokens}
        algorithm = f"--speculative-algorithm {config.method.upper()}"
        flags = {
            VLLM: [_speculative_flag(speculative)],
            SGLANG: [f"{algorithm} --speculative-draft-model-path {quoted(path)}"],
        }
        return cls(Host(target, config), flags, list(_common_faults(config, target, untapped)), speculative)

    def follow(self, schedule: Sequence[tuple[int, int, int]]) -> None:
        """Makes vLLM draft fewer tokens under load. An entry has the fewest and most requests, and theirs."""
        self.speculative[SCHEDULE_KEY] = schedule
        self.flags[VLLM][0] = _speculative_flag(self.speculative)

    def warnings(self, format: ExportFormat = "hf") -> list[str]:
        """A sentence for each way in which a reader of the format would not compute what was trained."""
        readers = self._readers(format)
        affected = (
            ([e for e in engines if e in readers], problem) for engines, problem, _ in self._in(format)
        )
        return [f"{' and '.join(engines)} would {problem}" for engines, problem in affected if engines]

    def remarks(self, format: ExportFormat = "hf") -> list[str]:
        """On the commands that there are."""
        engines = self.commands(format)
        sizes = self.host.remarks() if VLLM in engines else []
        return sizes + [text for engine, text in self.reminders.items() if engine in engines]

    def commands(self, format: ExportFormat = "hf") -> dict[str, str]:
        """Only for the engines that compute what was trained."""
        faulty = {engine for fault in self._in(format) for engine in fault.engines}
        commands: dict[str, str] = {
            engine: self.host.command(engine, *lines)
            for engine, lines in self.flags.items()
            if engine in self._readers(format) and engine not in faulty
        }
        if VLLM in commands and OLD_VLLM in faulty:
            commands[VLLM] = console.Lines("# This needs vLLM 0.36.", commands[VLLM])
        return commands

    def _readers(self, format: ExportFormat) -> set[str]:
        readers = {VLLM, OLD_VLLM, SPECULATORS} if format == "speculators" else {VLLM, OLD_VLLM}
        return readers | {SGLANG} if format in self.sglang_formats else readers

    def _in(self, format: ExportFormat) -> list[Fault]:
        return [fault for fault in self.faults if format in fault.formats]


def is_tapped(target: TargetConfig) -> bool:
    """Whether some engine hands this target's hidden states to a drafter."""
    return not (any(_without_taps(VLLM, target)) and any(_without_taps(SGLANG, target)))


def untapped_in_vllm(target: TargetConfig, boundaries: tuple[int, ...]) -> Iterator[str]:
    yield from _without_taps(VLLM, target)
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


def is_deepseek(target: TargetConfig) -> bool:
    if target.architectures:
        return target.architectures[0].startswith(_DEEPSEEK_FAMILY)
    return target.model_type.startswith(("deepseek_v2", "deepseek_v3", "kimi_k2"))


def yarn_mismatch(rope: Rope, as_deepseek: bool) -> str | None:
    """The problem, if an engine's plain or DeepSeek code scales the rotation otherwise than training does."""
    amplitude = rope.yarn_gain(1)
    if as_deepseek:
        mscale = 1 if rope.mscale is None else rope.mscale
        amplitude = rope.yarn_gain(mscale) / rope.yarn_gain(rope.mscale_all_dim or 0)
    if math.isclose(amplitude, rope.amplitude):
        return None
    return (
        f"silently scale YaRN's rotation by {amplitude:.4g}, where training has {rope.amplitude:.4g}. "
        "Give the scale as both mscale and mscale_all_dim, without attention_factor."
    )


def _speculative_flag(speculative: dict[str, Any]) -> str:
    return f"--speculative-config {quoted(json.dumps(speculative))}"


def _common_faults(config: DrafterConfig, target: TargetConfig, untapped: tuple[str, ...]) -> Iterator[Fault]:
    for problem in untapped_in_vllm(target, config.boundaries):
        yield Fault((VLLM,), problem)
    for problem in _without_taps(OLD_VLLM, target):
        yield Fault((OLD_VLLM,), problem)
    taps_last = is_deepseek(target) or target.model_type == "gpt_oss"
    if config.boundaries[-1] == target.num_layers and not taps_last:
        yield Fault(
            (SGLANG,),
            f"not tap boundary {target.num_layers}, this target's last. End --target-layer-ids below it.",
        )
    if config.layer.hidden_size != config.target_hidden_size:
        yield Fault((SPECULATORS,), "refuse a drafter whose hidden size is not the target's.")
    if (window := target.shared_window) and not all(config.windows) and not config.layer.latent:
        yield Fault((VLLM,), f"silently apply the target's sliding window. Train with a window of {window}.")
    rope = config.layer.rope
    both_given = rope.mscale is not None and rope.mscale_all_dim is not None
    if not config.layer.latent and (mismatch := yarn_mismatch(rope, as_deepseek=both_given)):
        yield Fault((SGLANG,), mismatch)
    for problem in _without_taps(SGLANG, target, untapped):
        yield Fault((SGLANG,), problem)


def _without_taps(engine: str, target: TargetConfig, untapped: tuple[str, ...] = ()) -> Iterator[str]:
    """Each problem is what follows "vLLM would" or "SGLang would" in a warning."""
    for name in target.architectures[:1]:
        if name.removesuffix("ForCausalLM") in (untapped or _WITHOUT_TAPS[engine]):
            yield f"not start: {_VERSIONS[engine]}its code for {name} hands out no hidden states."


def _cached_values(layer: LayerConfig, gpus: int) -> int:
    """For one token on one GPU. GPUs divide the key heads between them, but not MLA's latent."""
    if layer.latent:
        return layer.latent.kv_lora_rank + layer.latent.qk_rope_head_dim
    return 2 * max(layer.num_kv_heads // gpus, 1) * layer.head_dim
