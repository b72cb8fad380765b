"""The three weights that training needs of a target, read without running or even knowing its layers."""

import re
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxdraft import console, hub
from jaxdraft.errors import UserError
from jaxdraft.models.logits import ConfigJson, language_model, require_supported

_PREFIX = r"(?:(?:model|language_model|text_model|llm|thinker|transformer|backbone)\.)*"
_EMBEDDING = "embed_tokens|tok_embeddings|word_embeddings|embeddings|embed|wte"
_HEAD = "lm_head|output|head"
_FINAL_NORM = "norm|norm_f|final_norm|final_layernorm|ln_f"

# Families, by model_type. These end in RMSNorm and a plain linear head.
_PLAIN = re.compile(
    "llama|mllama|mistral|ministral|mixtral|qwen2|qwen3|deepseek|kimi|glm|gpt_oss|phi3|olmo[23e]|smollm3|granite"
    "|minimax|seed_oss|ernie4|exaone4|hunyuan|longcat|nemotron_h|nemotron-nas|apertus|arcee|dots1|mimo"
)
# These store the norm's gain less 1.
_GAIN_LESS_ONE = re.compile(
    "gemma($|2|3($|_text))|recurrent_gemma|vaultgemma|qwen3_next|qwen3_5|qwen4|minimax_m3|step3p"
)


@dataclass(frozen=True)
class TargetHead:
    """The target's logits are `(rms_normalize(last_state) * final_norm) @ head.T`, in every family.

    The matrices keep their stored type, and are one array if the target ties them.
    """

    embedding: Float[np.ndarray, "vocab hidden"]
    head: Float[np.ndarray, "vocab hidden"]
    final_norm: Float[np.ndarray, "hidden"]


def read_target_head(name: str) -> TargetHead:
    require_supported(name)
    return read_stored_head(name)


def read_stored_head(name: str) -> TargetHead:
    """Also of a target whose logits they do not give: a drafter for it still uses its matrices."""
    config = ConfigJson(language_model(hub.read_config(name)), f"{name}'s config.json")
    family = config.get("model_type") or ""
    divisor = (config.get("logits_scaling") or 1) if family.startswith("granite") else 1

    stored = hub.tensor_names(name)
    embedding, final_norm = (_find(name, stored, part) for part in (_EMBEDDING, _FINAL_NORM))
    # Older configs leave the key out when it is true.
    tied = config.get("tie_word_embeddings", not _modules(stored, _HEAD))
    head = embedding if tied else _find(name, stored, _HEAD)
    tensors = hub.read_tensors(name, {embedding, head, final_norm})
    vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
    for key, shape in {embedding: (vocab, hidden), head: (vocab, hidden), final_norm: (hidden,)}.items():
        check_weight(name, key, tensors[key], shape)

    gain = tensors[final_norm].astype(np.float32)
    if _GAIN_LESS_ONE.match(family):
        gain += 1
    elif not _PLAIN.match(family):
        console.warn(
            f"jaxdraft does not know the model type {family!r} of {name}, and takes its logits to be a "
            "plain RMSNorm followed by a linear head."
        )
    scaled_head = tensors[head] if divisor == 1 else tensors[head].astype(np.float32) / divisor
    return TargetHead(tensors[embedding], scaled_head, gain)


def check_weight(model: str, key: str, tensor: np.ndarray, shape: tuple[int, ...]) -> None:
    if "float" not in tensor.dtype.name:
        raise UserError(f"{model} holds {key} quantized, as {tensor.dtype}. Use an unquantized copy.")
    if tensor.shape != shape:
        raise UserError(
            f"{model} holds {key} with the shape {list(tensor.shape)}, but its config.json implies "
            f"{list(shape)}. Use the config that belongs to these weights."
        )


def _modules(stored: list[str], part: str) -> list[str]:
    pattern = re.compile(rf"({_PREFIX}(?:{part}))\.")
    return sorted({match[1] for key in stored if (match := pattern.match(key))})


def _find(name: str, stored: list[str], part: str) -> str:
    """The name of the one weight that plays this part."""
    modules = _modules(stored, part)
    if len(modules) != 1:
        found = f"several: {', '.join(modules)}" if modules else "none"
        raise UserError(
            f"{name} must have one tensor named like {part.partition('|')[0]}.weight, and has {found}. "
            "Name a whole causal language model."
        )
    weight = f"{modules[0]}.weight"
    others = [key for key in stored if key.startswith(f"{modules[0]}.") and key != weight]
    if others == [f"{modules[0]}.bias"]:
        raise UserError(f"{name} has {others[0]}. jaxdraft supports only a final norm and head without bias.")
    if others:
        raise UserError(
            f"{name} holds {modules[0]} quantized (it has {others[0]}). Name the unquantized model as "
            "--target: only its embedding, final norm and head are read."
        )
    return weight
