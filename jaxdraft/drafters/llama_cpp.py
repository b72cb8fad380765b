"""Serving a drafter with llama.cpp, through its own converter. Read from its source at commit 0c1e57098.

It misreads the default EAGLE-3 drafter, so only the card has its warnings, unless `--llama-cpp` is given.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from jaxdraft import console, hub
from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.engines import LLAMA_CPP, ExportFormat, Fault, Serving, quoted
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.rope import Rope

# The targets whose code hands states to a drafter.
_TAPPED = re.compile(
    r"(Llama|Mistral|Mixtral|InternLM3|Qwen3(Moe|Next|_5|_5Moe)?|Qwen4Exp|GptOss|Gemma4(Unified)?|DeepseekV4"
    r"|MiniMax(M1|M2|Text01)|MiMoV2(Flash)?|NemotronH|Lfm2(Moe)?|BailingMoeV3|HunYuan(DenseV1|VL)|Nanbeige"
    r"|MuseGlimmer)For"
)


@dataclass(frozen=True)
class Rules:
    """A family's."""

    # What follows "llama.cpp would", from the drafter, the format, and the weights that are not the target's.
    own_problems: Callable[[Any, ExportFormat, Collection[str]], Iterator[str]]
    scalings: tuple[str, ...]  # of RoPE
    taps_last: tuple[str, ...]  # how the names start of the targets whose last boundary it can read
    defaults: dict[str, Any] = field(default_factory=dict)  # of a new drafter's settings

    def with_defaults(self, settings: HeadSettings, target: TargetConfig) -> HeadSettings:
        rope, defaults = target.layer.rope, dict(self.defaults)
        if not self._rotates_as(rope):
            defaults["rope_theta"] = rope.rope_theta  # Setting it drops the target's scaling.
        return replace(settings, **{n: v for n, v in defaults.items() if getattr(settings, n) is None})

    def faults(self, config: DrafterConfig, target: TargetConfig, own: Collection[str]) -> Iterator[Fault]:
        name = "".join(target.architectures[:1])
        if name and not _TAPPED.match(name):
            yield Fault((LLAMA_CPP,), f"not start: its code for {name} hands out no hidden states.")
            return
        for format in get_args(ExportFormat):
            problems = *self._problems(config, target, name), *self.own_problems(config, format, own)
            yield from (Fault((LLAMA_CPP,), problem, (format,)) for problem in problems)

    def _problems(self, config: DrafterConfig, target: TargetConfig, name: str) -> Iterator[str]:
        layer, last = config.layer, target.num_layers
        if config.boundaries[-1] == last and not name.startswith(self.taps_last):
            yield f"not tap boundary {last}, this target's last. End --target-layer-ids below it."
        if layer.qkv_bias or layer.output_bias or layer.mlp_bias:
            yield "refuse the drafter's biases."
        if not self._rotates_as(layer.rope):
            yield f"silently misread this {layer.rope.rope_type} RoPE. --rope-theta gives a plain one."

    def _rotates_as(self, rope: Rope) -> bool:
        """Of YaRN's settings it reads only the factor and the original context."""
        ramp = rope.beta_fast or 32, rope.beta_slow or 1, rope.truncate is not False
        is_usual = ramp == (32, 1, True) and math.isclose(rope.amplitude, rope.yarn_gain(1))
        return rope.rope_type in self.scalings and (rope.rope_type != "yarn" or is_usual)


def warnings(serving: Serving, format: ExportFormat) -> list[str]:
    faults = (fault for fault in serving.faults if LLAMA_CPP in fault.engines and format in fault.formats)
    return [f"{LLAMA_CPP} would {fault.problem}" for fault in faults]


def commands(serving: Serving, format: ExportFormat) -> dict[str, str]:
    """They convert the export, and serve it beside the target's own GGUF file."""
    target, speculative = serving.host.target.name, serving.speculative
    # The converter reads only the target's config and tokenizer.
    download = f"\"$(hf download {target} --exclude '*.safetensors' --quiet)\""
    lines = console.Lines(
        f"python convert_hf_to_gguf.py {quoted(speculative['model'])} --outfile drafter.gguf \\",
        f"  --target-model-dir {download if hub.is_hub_name(target) else quoted(target)}",
        f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{speculative['method']} "
        f"--spec-draft-n-max {speculative['num_speculative_tokens']}",
    )
    return {} if warnings(serving, format) else {LLAMA_CPP: lines}
