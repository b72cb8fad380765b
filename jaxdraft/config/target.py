"""Settings of the target model: how it runs, where it is served, how it samples, and the states it gives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxdraft.config.fields import Settings, flag, setting
from jaxdraft.errors import UserError

TARGET_HELP = "The target model: a Hugging Face name or a folder."
TARGET_ALIASES = ("verifier_name_or_path",)


class TargetSettings(Settings, title="Target model"):
    target: str = setting(help=TARGET_HELP, aliases=TARGET_ALIASES)
    dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", help="The type to compute in. auto is bfloat16 on accelerators and float32 on a CPU."
    )
    attention: Literal["auto", "xla", "pallas"] = setting(
        "auto", help="The attention kernel. On a GPU, auto checks and times both and takes the faster."
    )
    seed: int = setting(
        42, help="Seeds the initial weights, the split, the rows and sampling.", minimum=0, maximum=2**31 - 1
    )
    target_python: str | None = setting(
        None,
        help="A Python that has PyTorch and transformers, to run the target in place of the built-in one.",
    )
    target_gpus: tuple[int, ...] | None = setting(
        None,
        help="The GPUs of --target-python, by their numbers on the host. Default: all that it sees.",
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_gpus and not self.target_python:
            raise UserError("--target-gpus needs --target-python. For the others, set CUDA_VISIBLE_DEVICES.")
        for name in ("vllm_endpoint", "server_command"):
            if self.target_python and vars(self).get(name):
                raise UserError(f"--target-python and {flag(name)} are two ways to run the target. Give one.")


class ResultSettings(Settings, title="Input and output"):
    json: bool = setting(False, help="Print the result as JSON.")


class InputSettings(Settings, title="Input and output"):
    max_bad_share: float = setting(
        0.05, help="Unusable samples are skipped up to this share; more is an error.", minimum=0, maximum=1
    )
    trust_remote_code: bool = setting(
        False, help="Let the target's tokenizer, and its model in --target-python, run their own Python code."
    )


class BoundarySettings(Settings, title="Hidden states"):
    target_layer_ids: tuple[int, ...] | None = setting(
        None,
        help="The target's hidden states that the drafter reads: i is the state after i layers. "
        "Default: what the features record; for new features 2, N/2 and N-3 of N layers.",
        minimum=0,
    )


class ServerSettings(Settings, title="vLLM server"):
    vllm_endpoint: tuple[str, ...] | None = setting(
        None, help="A vLLM server to use in place of the built-in target, or several that share the work."
    )
    request_timeout: float = setting(
        120.0, help="Seconds that a server may go without progress on any request.", minimum=0.001
    )
    max_retries: int = setting(3, help="How often a failed request is sent again.", minimum=0)
    concurrency: int = setting(128, help="Requests in flight at once, on each server.", minimum=1)


@dataclass(frozen=True)
class HeadConfig:
    """What turns the products of a target's `lm_head` into its logits. A drafter inherits none of it."""

    scale: float = 1.0
    soft_cap: float | None = None
    # Only a measured head has these: its tensors' stored names, and what its norm adds to the gain.
    embedding: str = ""
    head: str = ""
    final_norm: str = ""  # none, if the norm has no weights
    gain_offset: int = 0

    @property
    def is_measured(self) -> bool:
        return bool(self.head)

    def logits(self, products: Any) -> Any:
        """Of a NumPy or a JAX array."""
        if cap := self.soft_cap:
            return cap * products.__array_namespace__().tanh(products * (self.scale / cap))
        return products if self.scale == 1 else products * self.scale


@dataclass(frozen=True)
class Sampling:
    """vLLM applies the penalties first, and then the rest in this order. Each default changes nothing, and
    a temperature of 0 is greedy."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def greedy(self) -> bool:
        return not self.temperature

    @property
    def truncations(self) -> dict[str, float]:
        return self._in_use(TRUNCATIONS)

    @property
    def penalties(self) -> dict[str, float]:
        return self._in_use(PENALTIES)

    def without_penalties(self) -> "Sampling":
        return replace(self, **PENALTIES)  # type: ignore[arg-type]

    def text(self) -> str:
        used = {"temperature": self.temperature} | self.truncations | self.penalties
        return ", ".join(f"{name.replace('_', '-')} {value:g}" for name, value in used.items())

    def _in_use(self, names: Iterable[str]) -> dict[str, float]:
        return {name: value for name in names if (value := vars(self)[name]) != vars(GREEDY)[name]}


GREEDY = Sampling()
TRUNCATIONS = ("min_p", "top_k", "top_p")
PENALTIES = {name: value for name, value in vars(GREEDY).items() if name.endswith("_penalty")}


class GenerationSettings(Settings, title="Sampling"):
    max_new_tokens: int = setting(
        8192, help="The longest reply, reasoning included. The target's context ends one too.", minimum=1
    )
    temperature: float | None = setting(
        None,
        help="The sampling temperature; 0 is greedy. Default: that of the target's generation_config.json, "
        "or else 0.",
        minimum=0,
    )
    min_p: float | None = setting(
        None, help="Cut tokens less likely than this share of the likeliest.", minimum=0, maximum=1
    )
    top_k: int | None = setting(None, help="Keep only so many tokens; 0 or -1 keeps all.", minimum=-1)
    top_p: float | None = setting(
        None, help="Keep the fewest tokens whose probabilities add up to this.", minimum=0, maximum=1
    )
    repetition_penalty: float | None = setting(
        None, help="Scale down the logits of tokens in the prompt or the reply; 1 does nothing.", minimum=0
    )
    presence_penalty: float | None = setting(
        None, help="Subtract this from the logit of a token that the reply has.", minimum=-2, maximum=2
    )
    frequency_penalty: float | None = setting(
        None, help="Subtract this for each time that the reply has the token.", minimum=-2, maximum=2
    )
    generation_config: str | None = setting(
        None,
        help="The generation_config.json that gives the sampling where no flag does: a file, its folder, or "
        "auto for the target's own. A file that is named here means a temperature of 1 if it gives none.",
    )
    generation_slots: int = setting(
        256, help="The most replies that the built-in target or --target-python writes at once.", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p == 0:
            raise UserError("--top-p must be above 0. For the likeliest token alone, give --temperature 0.")
        if self.repetition_penalty == 0:
            raise UserError("--repetition-penalty must be above 0. For no penalty, give 1.")

    @property
    def sampling(self) -> Sampling:
        """What these settings say. `with_generation_config` adds what the target does."""
        assert self.generation_config is None, "`with_generation_config` reads it first"
        given = {name: value for name in vars(GREEDY) if (value := vars(self)[name]) is not None}
        return Sampling(**given | {"top_k": max(self.top_k or 0, 0)}) if self.temperature else GREEDY
