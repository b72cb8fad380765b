"""The built-in target: Llama, Mistral, Qwen2 and Qwen3."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxdraft import hub
from jaxdraft.devices.hosts import require_free_gpus
from jaxdraft.devices.kernels import Choice, HeadShape, present_kernel, suited_to_length
from jaxdraft.devices.programs import keep_compiled_programs
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import LayerConfig, TargetConfig, read_rope
from jaxdraft.models.describe import describe_target
from jaxdraft.models.layers import DecoderLayer, Weights, rms_norm, torch_name, weights_of, with_weights
from jaxdraft.models.logits import require_supported
from jaxdraft.models.teacher import check_weight, read_target_head
from jaxdraft.ops.attention import Kernel
from jaxdraft.ops.products import product

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_USE_A_SERVER = "Serve it with vLLM, and pass --vllm-endpoint."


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
        raise UserError(
            f"{name} has the model type {family!r}, and the built-in target runs only "
            f"{', '.join(_FAMILIES)}. {_USE_A_SERVER}"
        )
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized, which the built-in target cannot run. {_USE_A_SERVER}")
    try:
        read_rope(config, f"{name}'s config.json")
    except UserError as error:
        raise UserError(f"{error} {_USE_A_SERVER}") from None
    rope = config.get("rope_parameters") or {}
    for key, usual in (("hidden_act", "silu"), ("partial_rotary_factor", 1), ("rope_interleaved", False)):
        if (value := rope.get(key, config.get(key))) not in (None, usual):
            raise UserError(f"{name} sets {key} to {value}, which the built-in target lacks. {_USE_A_SERVER}")


def _abstract_layer(config: LayerConfig) -> DecoderLayer:
    return jax.eval_shape(lambda: DecoderLayer(config, nnx.Rngs(0)))


def _refuse_unread(name: str, unread: set[str], layer: int) -> None:
    """A weight that the config does not call for would change the states if it were used."""
    for key in sorted(unread):
        if key.startswith(f"model.layers.{layer}.") and "rotary_emb" not in key:
            raise UserError(f"{name} has {key}, which its config.json does not call for. {_USE_A_SERVER}")
