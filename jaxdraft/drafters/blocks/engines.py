"""How vLLM and SGLang serve a block drafter, and where they would misread or refuse one."""

import json
from collections.abc import Iterator

from jaxdraft.drafters.blocks.config import BlockConfig, DSparkConfig
from jaxdraft.drafters.commands import NEVER_IN_SGLANG, OLD_VLLM, SGLANG, VLLM, Host, quoted, without_taps
from jaxdraft.drafters.faults import common_faults
from jaxdraft.drafters.serving import Fault, Serving
from jaxdraft.models.architecture import TargetConfig

# SGLang taps a target for these families by other code than for EAGLE-3. It has none for these.
_UNTAPPED_IN_SGLANG = (
    *NEVER_IN_SGLANG,
    *("Apertus", "ExaoneMoe", "Gemma3", "Glm4Moe", "LongcatFlash", "MiniMaxM2", "Qwen2", "Qwen2Moe"),
    *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Llama4", "Qwen2_5_VL")),
)
_TAPPED_ONLY_FOR_DSPARK = ("DeepseekV4", "KimiLinear")


def serving(config: BlockConfig, target: TargetConfig, drafter: str, draft_tokens: int) -> Serving:
    """With the block that was trained, whatever `draft_tokens` is: a slot may depend on the later ones."""
    speculative = {"method": config.family, "model": drafter, "num_speculative_tokens": config.guesses}
    flags = {
        VLLM: [f"--speculative-config {quoted(json.dumps(speculative))}"],
        SGLANG: [
            f"--speculative-algorithm {config.family.upper()} "
            f"--speculative-draft-model-path {quoted(drafter)}",
            f"--speculative-num-draft-tokens {config.guesses + 1}",
        ],
    }
    faults = [*common_faults(config, target), *_sglang_faults(config, target), *_family_faults(config)]
    if not isinstance(config, DSparkConfig):
        return Serving(Host(target, config), flags, faults)
    if not config.sample_from_anchor:  # It takes the config's block_size for the number of guesses.
        flags[SGLANG].append(f"--speculative-dspark-block-size {config.guesses}")
    return Serving(Host(target, config), flags, faults, sglang_formats=("hf", "speculators"))


def _sglang_faults(config: BlockConfig, target: TargetConfig) -> Iterator[Fault]:
    untapped = _UNTAPPED_IN_SGLANG + (() if isinstance(config, DSparkConfig) else _TAPPED_ONLY_FOR_DSPARK)
    for problem in without_taps(SGLANG, target, untapped):
        yield Fault((SGLANG,), problem)
    if config.boundaries[0] == 0:
        yield Fault(
            (SGLANG,), "refuse boundary 0 for a block drafter. Start --target-layer-ids at 1 or more."
        )
    if config.draft_vocab_size < config.vocab_size:
        yield Fault(
            (SGLANG,),
            "not serve a draft vocabulary: it gives a block drafter the target's output layer. "
            f"Train with --draft-vocab-size {config.vocab_size}.",
        )
    if config.layer.hidden_size != config.target_hidden_size:
        yield Fault((SGLANG,), "refuse a head whose hidden size is not the target's.")


def _family_faults(config: BlockConfig) -> Iterator[Fault]:
    if isinstance(config, DSparkConfig):
        if not config.markov_rank:
            yield Fault((SGLANG,), "refuse DSpark without a Markov head. Train with a --markov-rank above 0.")
        return
    if config.sample_from_anchor:
        yield Fault(
            (SGLANG,),
            "take each of DFlash's guesses from the wrong slot. Train with --no-sample-from-anchor, or with "
            "--speculator-type dspark.",
        )
        yield Fault((OLD_VLLM,), "refuse DFlash with --sample-from-anchor.")
    if len(set(config.causal)) > 1:
        yield Fault(
            (VLLM,),
            "silently make the layers without a window causal too. Export with --format hf.",
            ("speculators",),
        )
