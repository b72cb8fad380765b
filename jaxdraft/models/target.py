"""A target's weights: the three that training needs of any target, and the whole of a built-in one."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxdraft import console, hub
from jaxdraft.config.commands import ExtractSettings
from jaxdraft.config.target import HeadConfig
from jaxdraft.config.training import RecipeSettings
from jaxdraft.devices.gpus import keep_compiled_programs
from jaxdraft.devices.hosts import require_free_gpus
from jaxdraft.devices.kernels import Choice, HeadShape, present_kernel, suited_to_length
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, describe_target, read_rope
from jaxdraft.models.hf_config import ConfigJson, head_in, language_model, require_supported, require_teacher
from jaxdraft.models.layers import DecoderLayer, Weights, rms_norm, torch_name, weights_of, with_weights
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.products import product

_PREFIX = r"(?:(?:model|language_model|text_model|llm|thinker|transformer|backbone)\.)*"
_EMBEDDING = "embed_tokens|tok_embeddings|word_embeddings|embeddings|embed|wte"
_HEAD = "lm_head|output|head"
_FINAL_NORM = "norm|norm_f|final_norm|final_layernorm|ln_f"

# Families, by model_type. These end in RMSNorm and a plain linear head.
_PLAIN = re.compile(
    "llama|mllama|mistral|ministral|mixtral|qwen2|qwen3|deepseek|kimi|glm|gpt_oss|phi3|olmo[23e]|smollm3|granite"
    "|minimax|seed_oss|ernie4|exaone4|hunyuan|longcat|nemotron_h|nemotron-nas|apertus|arcee|dots1|mimo"
    "|gemma4|hyperclovax|falcon_h1|minicpm"
)
# These store the norm's gain less 1.
_GAIN_LESS_ONE = re.compile(
    "gemma($|2|3($|_text))|recurrent_gemma|vaultgemma|qwen3_next|qwen3_5|qwen4|minimax_m3|step3p"
)
_HEAD_ROWS_AT_ONCE = 4096  # All of a large head in float32 is gigabytes.


@dataclass(frozen=True)
class TargetHead:
    """The target's logits are `config.logits((rms_normalize(last_state) * final_norm) @ head.T)`.

    The matrices are as they are stored, which is how engines share them with a drafter. They are one array
    if the target ties them.
    """

    embedding: Float[np.ndarray, "vocab hidden"]
    head: Float[np.ndarray, "vocab hidden"]
    final_norm: Float[np.ndarray, "hidden"]
    config: HeadConfig = dataclasses.field(default_factory=HeadConfig)

    def normed(self, states: Float[np.ndarray, "tokens hidden"], eps: float) -> np.ndarray:
        return states / np.sqrt(np.mean(states**2, axis=-1, keepdims=True) + eps) * self.final_norm

    def logits(self, normed: Float[np.ndarray, "tokens hidden"]) -> Float[np.ndarray, "tokens vocab"]:
        """On the host, in float32."""
        logits = np.empty((len(normed), len(self.head)), np.float32)
        for start in range(0, len(self.head), _HEAD_ROWS_AT_ONCE):
            rows = slice(start, start + _HEAD_ROWS_AT_ONCE)
            logits[:, rows] = self.config.logits(normed @ self.head[rows].astype(np.float32).T)
        return logits


def read_target_head(name: str, known: HeadConfig | None = None) -> TargetHead:
    """The teacher. Unless what is `known` was measured, the target's config and its family say what it is."""
    if known and known.is_measured:
        # Another copy of the model, such as one that is quantized, may name its tensors otherwise.
        is_named_alike = {known.embedding, known.head} <= {*hub.tensor_names(name)}
        return _read_head(name, known if is_named_alike else _with_usual_names(name, known))
    require_supported(name)
    family = _language_config(name).get("model_type") or ""
    if not (_PLAIN.match(family) or _GAIN_LESS_ONE.match(family)):
        console.warn(
            f"jaxdraft does not know the model type {family!r} of {name}, and takes its logits to be a "
            "plain RMSNorm followed by a linear head. Extracting with --target-python measures them."
        )
    return read_stored_head(name)


def read_stored_head(name: str) -> TargetHead:
    """Also of a target whose logits they do not give: a drafter for it still uses its matrices."""
    config = _language_config(name)
    said, offset = head_in(config), 1 if _GAIN_LESS_ONE.match(config.get("model_type") or "") else 0
    head = _read_head(name, _with_usual_names(name, dataclasses.replace(said, gain_offset=offset)))
    return dataclasses.replace(head, config=said)


def made_up_head(target: TargetConfig) -> TargetHead:
    """For trying the devices before a head is measured."""
    hidden = target.layer.hidden_size
    matrix = np.resize(np.sin(np.arange(hidden + 1)).astype(np.float16), (target.vocab_size, hidden))
    return TargetHead(matrix, matrix, np.full(hidden, hidden**-0.5, np.float32), target.head)


def _with_usual_names(name: str, head: HeadConfig) -> HeadConfig:
    stored = hub.tensor_names(name)
    embedding, final_norm = (_find(name, stored, part) for part in (_EMBEDDING, _FINAL_NORM))
    # Older configs leave the key out when it is true.
    tied = _language_config(name).get("tie_word_embeddings", not _modules(stored, _HEAD))
    matrix = embedding if tied else _find(name, stored, _HEAD)
    return dataclasses.replace(head, embedding=embedding, head=matrix, final_norm=final_norm)


def _read_head(name: str, head: HeadConfig) -> TargetHead:
    vocab, hidden = map(_language_config(name).size, ("vocab_size", "hidden_size"))
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys((head.embedding, head.head), (vocab, hidden))
    shapes |= {head.final_norm: (hidden,)} if head.final_norm else {}
    tensors = hub.read_tensors(name, shapes)
    for key, shape in shapes.items():
        check_weight(name, key, tensors[key], shape)
    gain = tensors.get(head.final_norm, np.zeros(hidden)).astype(np.float32) + head.gain_offset
    return TargetHead(tensors[head.embedding], tensors[head.head], gain, head)


def _language_config(name: str) -> ConfigJson:
    return ConfigJson(language_model(hub.read_config(name)), f"{name}'s config.json")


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


_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class NotBuiltIn(UserError):
    """The built-in target cannot run this model, and another backend may. The message is the reason."""


@dataclass(frozen=True, eq=False)
class Target:
    """Weights on the default device. Callers compile one layer and call it for each, so that compiling
    takes the same time at any depth, and no weight is copied out of a stack."""

    config: TargetConfig
    embedding: Float[Array, "vocab hidden"]
    layers: tuple[Weights, ...]
    head: Weights  # the final norm's "scale", and the "kernel"
    attention: Kernel  # for whole sequences

    def stopping_at(self, token_ids: Iterable[int]) -> "Target":
        """The same target with more end tokens, such as the one that ends a turn in its chat template."""
        tokens = tuple(dict.fromkeys([*self.config.eos_token_ids, *token_ids]))
        return dataclasses.replace(self, config=dataclasses.replace(self.config, eos_token_ids=tokens))

    @property
    def dtype(self) -> np.dtype:
        return self.embedding.dtype


def head_shape(layer: LayerConfig) -> HeadShape:
    return HeadShape(layer.num_heads, *layer.key_shape, layer.value_shape[1])


def build_layer(config: LayerConfig, weights: Weights) -> DecoderLayer:
    return with_weights(_abstract_layer(config), weights)


def head_logits(
    config: LayerConfig, head: Weights, last_state: Float[Array, "*tokens hidden"]
) -> Float[Array, "*tokens vocab"]:
    norm = with_weights(jax.eval_shape(lambda: rms_norm(config.hidden_size, config, nnx.Rngs(0))), head)
    return product(norm(last_state), head["kernel"], jnp.float32)


def read_target_config(name: str) -> TargetConfig:
    """Of a target to train for."""
    require_supported(name)
    return describe_target(name)


def target_of(settings: ExtractSettings | RecipeSettings) -> TargetConfig:
    """As `read_target_config`, for a job in which the head may be measured."""
    require_teacher(settings)
    try:
        return describe_target(settings.target)
    except UserError:
        require_supported(settings.target)  # Mending the config would be in vain.
        raise


def load_target(name: str, dtype: jax.typing.DTypeLike, attention: Choice = "auto") -> Target:
    require_built_in(name)
    require_free_gpus()
    keep_compiled_programs()
    config = read_target_config(name)

    def on_device(tensor: np.ndarray) -> Array:
        return jnp.asarray(np.ascontiguousarray(tensor, jnp.dtype(dtype)))

    shapes = {path: weight.shape for path, weight in weights_of(_abstract_layer(config.layer)).items()}
    stored, layers = set(hub.tensor_names(name)), []
    for number in range(config.num_layers):
        keys = {f"model.layers.{number}.{torch_name(path)}": path for path in shapes}
        _refuse_unread(name, stored - keys.keys(), number)
        tensors = hub.read_tensors(name, keys)
        for key, path in keys.items():
            check_weight(name, key, tensors[key], shapes[path][::-1])
        layers.append({path: on_device(tensors[key].T) for key, path in keys.items()})
    _refuse_unread(name, stored, config.num_layers)
    target_head = read_target_head(name)
    head = {"scale": on_device(target_head.final_norm), "kernel": on_device(target_head.head.T)}
    # Prompts are mostly short, and a CPU's small blocks cost long ones little.
    kernel = suited_to_length(present_kernel(attention, head_shape(config.layer), dtype), 0)
    return Target(config, on_device(target_head.embedding), tuple(layers), head, kernel)


def require_built_in(name: str) -> None:
    config = hub.read_config(name)
    if (family := config.get("model_type")) not in _FAMILIES:
        raise NotBuiltIn(
            f"{name} has the model type {family!r}, and the built-in target runs only {', '.join(_FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise NotBuiltIn(f"{name} is quantized, which the built-in target cannot run.")
    if head_in(_language_config(name)) != HeadConfig():
        raise NotBuiltIn(f"{name} scales or soft-caps its logits, which the built-in target does not.")
    try:
        read_rope(config, f"{name}'s config.json")
    except UserError as error:
        raise NotBuiltIn(str(error)) from None
    rope = config.get("rope_parameters") or {}
    for key, usual in (("hidden_act", "silu"), ("partial_rotary_factor", 1), ("rope_interleaved", False)):
        if (value := rope.get(key, config.get(key))) not in (None, usual):
            raise NotBuiltIn(f"{name} sets {key} to {value}, which the built-in target lacks.")


def _abstract_layer(config: LayerConfig) -> DecoderLayer:
    return jax.eval_shape(lambda: DecoderLayer(config, nnx.Rngs(0)))


def _refuse_unread(name: str, unread: set[str], layer: int) -> None:
    """A weight that the config does not call for would change the states if it were used."""
    for key in sorted(unread):
        if key.startswith(f"model.layers.{layer}.") and "rotary_emb" not in key:
            raise NotBuiltIn(f"{name} has {key}, which its config.json does not call for.")
