"""How vLLM and SGLang serve a block drafter, and where they would misread or refuse one.

The settings of a block drafter's step: their defaults, and the objective that they give.

DFlash and DSpark as the rest of jaxdraft sees them.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

from jaxdraft import console
from jaxdraft.config.fields import flag
from jaxdraft.config.training import DEFAULT_TTT_STEPS, StepSettings
from jaxdraft.drafters.blocks.config import (
    BlockConfig,
    DFlashConfig,
    DSparkConfig,
    check_pretrained,
    new_config,
)
from jaxdraft.drafters.blocks.hf import from_engine, read_drafter_config, to_engine, torch_source
from jaxdraft.drafters.blocks.model import build_drafter, new_weights, weight_shapes
from jaxdraft.drafters.blocks.objective import BlockLoss
from jaxdraft.drafters.blocks.proposer import BlockProposer
from jaxdraft.drafters.engines import (
    NEVER_IN_SGLANG,
    OLD_VLLM,
    SGLANG,
    VLLM,
    Fault,
    Host,
    Serving,
    common_faults,
    quoted,
    without_taps,
)
from jaxdraft.drafters.family import Family, Resolved
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.losses import parse_loss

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


_DEFAULTS = {"max_anchors": 512, "dflash_decay_gamma": 4.0, "dpace_alpha": 0.5, "confidence_head_alpha": 1.0}


def resolve_defaults(settings: Resolved, config: BlockConfig) -> Resolved:
    """A block's guesses take the place of the unroll's steps, in cutting rows and in counting targets."""
    dflash = isinstance(config, DFlashConfig)
    loss = settings.loss_fn or ("ce" if dflash else "kl_div")
    only_ce = parse_loss(loss) == (("ce", 1),)
    weighting = settings.per_position_loss_weight or ("dpace" if dflash and only_ce else "fixed-exp-decay")
    if weighting == "dpace" and not only_ce:
        raise UserError(
            "--per-position-loss-weight dpace takes its weights from --loss-fn ce. Give that too."
        )
    if settings.total_seq_len < config.block_size:
        raise UserError(f"--total-seq-len must be at least the block's size, which is {config.block_size}.")
    if getattr(settings, "train_lm_head", False) and config.draft_vocab_size == config.vocab_size:
        console.warn(
            "SGLang and speculators would silently replace the output layer that --train-lm-head trains with "
            "the target's. Serve this drafter with vLLM, or leave the flag out."
        )
    unused = {"ttt_steps": (DEFAULT_TTT_STEPS, config.guesses), "ttt_step_loss_decay": (1,), "ttt_keep": (1,)}
    for name, harmless in unused.items():
        if getattr(settings, name, None) not in (None, *harmless):
            console.note(f"note: {flag(name)} has no effect: a block drafter is not unrolled.")
    changes: dict[str, Any] = {n: value for n, value in _DEFAULTS.items() if getattr(settings, n) is None}
    changes |= {
        "loss_fn": loss,
        "per_position_loss_weight": weighting,
        "num_draft_tokens": _draft_tokens(settings.num_draft_tokens, config),
        "ttt_steps": config.guesses,
        "ttt_step_loss_decay": 1,
        "ttt_keep": 1,
    }
    return dataclasses.replace(settings, **{n: v for n, v in changes.items() if hasattr(settings, n)})


def _draft_tokens(given: int | None, config: BlockConfig) -> int:
    if given is None:
        return config.guesses
    if given > config.guesses:
        raise UserError(f"--num-draft-tokens is {given}, and this drafter's block drafts {config.guesses}.")
    if given < config.guesses and not all(config.causal):
        console.warn(
            f"this drafter's slots see the later ones, so it drafts otherwise with {given} tokens than with "
            f"the {config.guesses} that it trains on. Decoding takes the shorter block, as an engine would; "
            "a prediction from features takes the whole one."
        )
    return given


def new_objective(
    config: BlockConfig, settings: StepSettings, kernel: Kernel, teacher_eps: float
) -> BlockLoss:
    assert settings.loss_fn and settings.dflash_decay_gamma and settings.max_anchors, (
        "`resolve_defaults` sets them"
    )
    return BlockLoss(
        config,
        config.guesses,
        parse_loss(settings.loss_fn),
        kernel,
        settings.total_seq_len,
        teacher_eps,
        decay=math.exp(-1 / settings.dflash_decay_gamma),
        dpace_alpha=settings.dpace_alpha if settings.per_position_loss_weight == "dpace" else None,
        confidence_alpha=settings.confidence_head_alpha or 0.0,
        max_anchors=settings.max_anchors,
    )


def _family(title: str, kind: type[BlockConfig]) -> Family[BlockConfig]:
    return Family(
        title=title,
        config_type=kind,
        whole_vocabulary=True,
        new_config=functools.partial(new_config, kind),
        new_weights=new_weights,
        check_pretrained=check_pretrained,
        weight_shapes=weight_shapes,
        module=build_drafter,
        resolve_defaults=resolve_defaults,
        objective=new_objective,
        proposer_type=BlockProposer,
        to_engine=to_engine,
        read_config=functools.partial(read_drafter_config, kind),
        from_engine=from_engine,
        torch_module=torch_source,
        serving=serving,
    )


DFLASH, DSPARK = _family("DFlash", DFlashConfig), _family("DSpark", DSparkConfig)
