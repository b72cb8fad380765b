"""Settings that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxdraft.config.declare import Settings, setting

TARGET_HELP = "The target model: a Hugging Face name or a folder."
TARGET_ALIASES = ("verifier_name_or_path",)


@dataclass(frozen=True, kw_only=True)
class TargetSettings(Settings):
    target: str = setting(help=TARGET_HELP, aliases=TARGET_ALIASES)
    dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", help="The type to compute in. auto is bfloat16 on accelerators and float32 on a CPU."
    )
    attention: Literal["auto", "xla", "pallas"] = setting(
        "auto", help="The attention kernel. On a GPU, auto checks and times both and takes the faster."
    )
    seed: int = setting(
        42, help="Seeds the first weights, the split, the rows and sampling.", minimum=0, maximum=2**31 - 1
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    save_path: Path = setting(help="The folder to write to.")


@dataclass(frozen=True, kw_only=True)
class ResultSettings(Settings):
    json: bool = setting(False, help="Print the result as JSON.")


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    max_bad_share: float = setting(
        0.05, help="Unusable samples are skipped up to this share; more is an error.", minimum=0, maximum=1
    )
    trust_remote_code: bool = setting(False, help="Let the target's tokenizer run its own Python code.")


@dataclass(frozen=True, kw_only=True)
class BoundarySettings(Settings):
    target_layer_ids: tuple[int, ...] | None = setting(
        None,
        help="The boundaries whose states the drafter reads: i is the state after i layers. "
        "Default: what the features record; for new features 2, N/2 and N-3 of N layers.",
        minimum=0,
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    vllm_endpoint: tuple[str, ...] | None = setting(
        None, help="A vLLM server to use in place of the built-in target, or several that share the work."
    )
    request_timeout: float = setting(
        120.0, help="Seconds that a server may go without progress on any request.", minimum=0.001
    )
    max_retries: int = setting(3, help="How often a failed request is sent again.", minimum=0)
    concurrency: int = setting(128, help="Requests in flight at once, on each server.", minimum=1)
