"""The settings of each command but `train` and `bst`, and the groups that only these take."""

import json
import re
import typing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from jaxdraft.config.fields import Custom, Settings, flag, setting
from jaxdraft.config.target import (
    TARGET_ALIASES,
    TARGET_HELP,
    BoundarySettings,
    GenerationSettings,
    InputSettings,
    ResultSettings,
    ServerSettings,
    TargetSettings,
)
from jaxdraft.config.training import RecipeSettings, StepSettings, require_distinct
from jaxdraft.errors import UserError

DRAFT_TOKEN_COST = 0.1
_DTYPE_HELP = "The type of the exported weights."
_STEP_HELP = (
    "Which checkpoint of a run: last, best or a step's number. auto is the last, or the best if held-out "
    "samples show that the last is worse."
)

Storage = Literal["bfloat16", "float32", "int8", "int4"]
Part = Literal[
    "machine", "kernels", "step", "profile", "run", "options", "blocks", "async_dispatch", "pytorch"
]
PARTS: tuple[Part, ...] = typing.get_args(Part)


class ConversationSettings(InputSettings, title="Reading conversations"):
    subset: str | None = setting(None, help="The subset of a data set that has several.")
    split: str | None = setting(None, help="The split of a data set or a folder. Default: train.")
    chat_template: Path | None = setting(None, help="A Jinja file to use in place of the target's template.")
    chat_template_kwargs: str | None = setting(
        None, help="Variables for the chat template, as JSON text: '{\"enable_thinking\": false}'.", json=True
    )

    def read_chat_template(self) -> str | None:
        try:
            return self.chat_template.read_text("utf-8-sig") if self.chat_template else None
        except (OSError, UnicodeError) as error:
            raise UserError(f"--chat-template must name a UTF-8 text file: {error}.") from None

    def template_options(self) -> dict[str, Any]:
        try:
            options = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            options = None
        if not isinstance(options, dict):
            raise UserError(f"--chat-template-kwargs must be a JSON object, not {self.chat_template_kwargs}.")
        return options


class ManagedServerSettings(ServerSettings, title="A managed server"):
    server_command: str | None = setting(
        None,
        help="Starts the target's server, such as 'vllm serve TARGET', or SGLang's. jaxdraft adds the flags "
        "for extraction or for the drafter, starts it when it needs it, and stops it again.",
    )
    server_timeout: float = setting(3600.0, help="Seconds to wait for that server to come up.", minimum=0.001)


class PrepareSettings(ConversationSettings, TargetSettings, GenerationSettings, ManagedServerSettings):
    """Turn conversations into token ids and loss masks.

    jaxdraft prepare --target Qwen/Qwen3-8B --data-path chats.jsonl
        --save-path prepared
    """

    usual = "split max_samples regenerate max_new_tokens temperature chat_template_kwargs vllm_endpoint"
    data_path: tuple[str, ...] = setting(
        help="Conversations or bare prompts: files, folders or data sets' names, read in this order.",
        adds=True,
    )
    save_path: Path = setting(help="The folder for the prepared data.")
    max_samples: int | None = setting(None, help="Read only the first so many conversations.", minimum=1)
    regenerate: bool = setting(False, help="Have the target rewrite every reply, not only missing ones.")
    missing_replies: Literal["write", "drop"] = setting(
        "write", help="Whether the target answers a last turn that has no reply, or that turn is dropped."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_distinct(self.data_path)


class InspectSettings(ConversationSettings, ResultSettings):
    """Show any input as the trainer sees it, with the supervised text marked.

    jaxdraft inspect --target Qwen/Qwen3-8B --data-path chats.jsonl
    """

    usual = "target max_samples split chat_template chat_template_kwargs json"
    data_path: str = setting(help="Conversations, prepared data or features.")
    target: str | None = setting(None, help=TARGET_HELP, aliases=TARGET_ALIASES)
    max_samples: int | None = setting(None, help="Show only the first so many samples.", minimum=1)


class StorageSettings(BoundarySettings, title="Hidden states"):
    hidden_states_dtype: Storage = setting(
        "bfloat16",
        help="The type that hidden states are stored in. int8 takes about half of bfloat16's bytes, and int4 "
        "a little over a quarter.",
    )


class ExtractSettings(InputSettings, TargetSettings, StorageSettings, ServerSettings):
    """Store the target's hidden states for prepared data.

    jaxdraft extract --target Qwen/Qwen3-8B --data-path prepared
        --save-path features
    """

    usual = "vllm_endpoint concurrency target_layer_ids hidden_states_dtype"
    data_path: str = setting(help="The folder that `jaxdraft prepare` wrote.")
    save_path: Path = setting(help="The folder for the feature store.")
    replace_samples: bool = setting(
        False, help="Let a store that was made from other data drop the samples that this data lacks."
    )


class FormatSettings(Settings, title="Exporting"):
    format: Literal["hf", "speculators"] = setting(
        "hf", help="hf is read by vLLM and SGLang; speculators by vLLM and speculators."
    )
    export_dtype: Literal["bfloat16", "float16", "float32"] = setting("bfloat16", help=_DTYPE_HELP)
    torch_module: bool = setting(
        False,
        help="Add modeling_drafter.py, which loads the export in plain PyTorch and computes its drafts.",
    )
    license: str | None = setting(
        None, help="The licence for the model card, such as apache-2.0. Give it for a drafter to be shared."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.license and not re.fullmatch(r"\w[\w .,+()-]*", self.license.strip()):
            raise UserError(
                f"--license takes a licence's name, such as apache-2.0, and not {self.license}. "
                "Put its text in the drafter's folder, as LICENSE."
            )


class ExportSettings(FormatSettings):
    """Write a checkpoint as a PyTorch drafter: config.json and model.safetensors.

    jaxdraft export --checkpoint run --save-path drafter
    """

    usual = "step format export_dtype target license torch_module"
    checkpoint: str | Custom = setting(
        help="A training run's folder, or a drafter to convert: a folder or a hub name."
    )
    save_path: Path = setting(help="The folder for the exported drafter.")
    step: str = setting("auto", help=_STEP_HELP)
    # Only this command has the alias: in the others, --dtype is the type to compute in.
    export_dtype: Literal["bfloat16", "float16", "float32"] = setting(
        "bfloat16", help=_DTYPE_HELP, aliases=("dtype",)
    )
    target: str | None = setting(
        None,
        help="The target model: a Hugging Face name or a folder. Default: what the checkpoint records.",
        aliases=TARGET_ALIASES,
    )
    target_layer_ids: tuple[int, ...] | None = setting(
        None,
        help="The hidden states that a drafter was trained on, where its config leaves them open: "
        "i is the state after i layers.",
        minimum=0,
    )


class RotationSettings(ManagedServerSettings, title="Rotation"):
    max_store_gib: float | None = setting(
        None,
        help="The most disk for features. If they need more, the run rotates: it extracts what fits, "
        "trains on it, frees it and goes on.",
        minimum=1e-9,
    )
    one_pass: bool = setting(
        False,
        help="Take the hidden states while the server writes the replies, and not in a second pass. "
        "`jaxdraft plan` says which is faster.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if vars(self).get("online") and (self.max_store_gib or self.server_command or self.one_pass):
            raise UserError(
                "--online stores no features, and needs its server all through training. Leave it out to use "
                "--max-store-gib, --server-command or --one-pass."
            )


class EvalSettings(
    ConversationSettings,
    ResultSettings,
    StepSettings,
    BoundarySettings,
    GenerationSettings,
    ManagedServerSettings,
):
    """Measure a drafter's acceptance length, by speculative decoding or from stored features.

    jaxdraft eval --target Qwen/Qwen3-8B --drafter drafter --prompts test.jsonl
    """

    usual = """drafter prompts data_path baseline vllm_endpoint server_command num_draft_tokens max_samples
        max_new_tokens temperature json"""
    drafter: str | None = setting(None, help="An exported drafter, a training run's folder or a hub name.")
    prompts: str | None = setting(None, help="Prompts to decode with the drafter.")
    data_path: str | None = setting(None, help="Features to compute the loss and predict acceptance on.")
    step: str = setting("auto", help=_STEP_HELP)
    max_samples: int | None = setting(None, help="Use only the first so many prompts or samples.", minimum=1)
    draft_cost: float = setting(
        DRAFT_TOKEN_COST,
        help="What drafting and verifying one more token is assumed to cost, as a share of a pass of the "
        "target. The timings of `jaxdraft speedup` take its place.",
        minimum=0,
    )
    per_prompt: bool = setting(False, help="Give the figures of each prompt or sample too.")
    throughput: bool = setting(True, help="With a server, time its output tokens a second too.")
    concurrencies: tuple[int, ...] = setting(
        (1, 8, 32), help="The numbers of requests in flight at which a server is timed.", minimum=1
    )
    baseline: str | None = setting(
        None, help="A second drafter, to compare --drafter with on the same input."
    )
    baseline_step: str = setting("auto", help="As --step, for the baseline.")
    baseline_num_draft_tokens: int | None = setting(
        None, help="As --num-draft-tokens, which is its default, for the baseline.", minimum=1
    )
    baseline_layer_ids: tuple[int, ...] | None = setting(
        None, help="As --target-layer-ids, which is its default, for the baseline.", minimum=0
    )
    baseline_draft_cost: float | None = setting(
        None, help="As --draft-cost, which is its default, for the baseline.", minimum=0
    )
    baseline_endpoint: str | None = setting(
        None, help="A second server, with another drafter or none, to compare --vllm-endpoint's speed with."
    )

    def check_inputs(self, served: bool) -> None:
        """Nothing that asks for a comparison is passed over. `served` is whether a server will draft."""
        if bool(self.prompts) == bool(self.data_path):
            raise UserError("jaxdraft eval needs either --prompts, to decode, or --data-path, for features.")
        if served and self.baseline:
            raise UserError("A server has its own drafter. Give --baseline-endpoint in place of --baseline.")
        if served and self.per_prompt:
            raise UserError("--per-prompt cannot be had from a server, whose counters are totals.")
        if served and self.throughput and not self.concurrencies:
            raise UserError("--concurrencies is empty. To time nothing, give --no-throughput.")
        if self.baseline_endpoint and not served:
            raise UserError("--baseline-endpoint needs --prompts, and a server to compare it with.")
        if not (served or self.drafter):
            raise UserError(
                "jaxdraft eval needs --drafter, unless --vllm-endpoint or --server-command has one."
            )
        allowed = ("baseline_endpoint", "baseline_draft_cost") if self.baseline_endpoint else ()
        for field in fields(self):
            needs_baseline = field.name.startswith("baseline_") and field.name not in allowed
            if needs_baseline and not self.baseline and getattr(self, field.name) != field.default:
                raise UserError(f"{flag(field.name)} needs --baseline.")

    def of_baseline(self) -> Self:
        """The settings that measure the baseline alone."""
        own: dict[str, Any] = {
            "drafter": self.baseline,
            "step": self.baseline_step,
            "num_draft_tokens": self.baseline_num_draft_tokens,
            "target_layer_ids": self.baseline_layer_ids,
            "draft_cost": self.baseline_draft_cost,
            "vllm_endpoint": self.baseline_endpoint,
        }
        return replace(self, **{name: value for name, value in own.items() if value is not None})


class PlanSettings(
    RecipeSettings, GenerationSettings, StorageSettings, RotationSettings, FormatSettings, ResultSettings
):
    """Say what a job will take: rows, steps, disk, memory, rotations and hours.

    jaxdraft plan --config kimi-k2.5 --samples 1e5 --gpu h200 --devices 8
    """

    usual = """data_path samples mean_tokens regenerate gpu devices disk_gib hidden_states_dtype
        total_seq_len epochs json"""
    data_path: tuple[Path, ...] | None = setting(
        None, help="Features or prepared data, if there are any yet: one input or more.", adds=True
    )
    save_path: Path | None = setting(
        None, help="If this folder holds a run, plan for resuming it. Nothing is written."
    )
    prompts: str | None = setting(None, help="The held-out prompts that `run` will end with, to check them.")
    gpu: Literal["rtx-pro-6000", "h100", "h200", "b200", "a100", "l40s", "rtx-5090"] = setting(
        "rtx-pro-6000", help="The GPU to compile the step for."
    )
    devices: int = setting(1, help="How many GPUs.", minimum=1)
    save_hlo: Path | None = setting(None, help="A folder for each program's optimized HLO, as *.hlo.")
    samples: int | None = setting(
        None, help="In place of --data-path: how many samples there will be.", minimum=1, maximum=10_000_000
    )
    mean_tokens: int = setting(
        2048,
        help="Without --data-path: the mean number of tokens in a sample.",
        aliases=("sample_length",),
        minimum=2,
        maximum=10_000_000,
    )
    supervised_share: float = setting(
        0.5, help="Without --data-path: the share of tokens that is supervised.", minimum=0.001, maximum=1
    )
    regenerate: bool = setting(
        False, help="With --samples: count the time for the target to write the replies."
    )
    disk_gib: float | None = setting(
        None, help="The free space for the job's folder. Default: enough.", minimum=1e-6
    )
    max_store_gib: float | None = setting(
        None, help="Plan for rotations of this size. Default: the most that --disk-gib allows.", minimum=1e-9
    )
    disk_gbps: float | None = setting(
        None, help="How many GB a second the features' disk reads. Default: enough.", minimum=0.001
    )
    generation_rate: float | None = setting(
        None, help="Tokens a second that a plain server writes, over all its requests.", minimum=0.001
    )
    extraction_rate: float | None = setting(
        None, help="Tokens a second that it prefills, or gives states for.", minimum=0.001
    )
    probe: bool = setting(False, help="Measure the rates that no flag gives on --vllm-endpoint.")
    server_start_minutes: float | None = setting(
        None, help="How long the target takes to come up. Default: a guess from its size.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples and self.continue_from:
            raise UserError(
                "--continue-from compares the data with its run's, so it needs --data-path, not --samples."
            )
        if self.probe and not self.vllm_endpoint:
            raise UserError("--probe needs --vllm-endpoint, the server to measure.")
        if (self.disk_gib or self.probe) and not (self.samples or self.data_path):
            raise UserError("To plan a whole job, give --samples and --mean-tokens, or --data-path.")


class RunSettings(PrepareSettings, StorageSettings, RecipeSettings, RotationSettings, FormatSettings):
    """Prepare, extract, train, export and evaluate. Run it again to resume.

    jaxdraft run --target Qwen/Qwen3-8B --data-path chats.jsonl --save-path job
    """

    usual = """prompts regenerate max_samples vllm_endpoint server_command max_store_gib speculator_type
        from_pretrained epochs total_seq_len lr"""
    data_path: tuple[str, ...] = setting(
        help="One or more inputs: conversations or bare prompts, or prepared data or features to start from.",
        adds=True,
    )
    save_path: Path = setting(help="The job's folder, with a folder for each stage.")
    prompts: str | None = setting(None, help="Held-out prompts, to end with real speculative decoding.")
    stop_after: Literal["prepare", "extract", "train"] | None = setting(
        None, help="Stop after this stage, such as to shut down a server that holds the GPUs."
    )


class ReportSettings(ResultSettings):
    """Write a page on a run, finished or not, or compare several runs.

    jaxdraft report quarter half whole
    """

    usual, positional = "out json", "save_path"
    save_path: tuple[Path, ...] = setting(
        help="The folders of runs or jobs, with or without this flag. The first is the baseline.", adds=True
    )
    out: Path | None = setting(
        None, help="The page, or its folder. Default: report.html or comparison.html in the first run's."
    )


class GpuCheckSettings(Settings):
    """Check and time jaxdraft on this host's GPUs. The exit code is 1 if a part fails.

    jaxdraft gpu-check --parts machine kernels
    """

    usual = "out size parts limit pack"
    out: Path = setting(Path("runs/gpu-check"), help="The folder for results.json, and a log a part.")
    size: Literal["kimi", "tiny"] = setting(
        "kimi", help="kimi needs a GPU with 64 GiB, and tiny runs on a CPU."
    )
    parts: tuple[Part, ...] = setting((), help=f"Run only these, of {', '.join(PARTS)}.")
    limit: bool = setting(True, help="Stop a part that takes too long. --no-limit lets each run to its end.")
    torch_python: str | None = setting(None, help="The Python that has PyTorch. Default: this one.")
    pack: Path | None = setting(
        None, help="Only put in this folder the wheels that a machine with no network needs."
    )
    pack_python: str = setting("3.12", help="The version of Python that those wheels are for.")
    wheels: Path | None = setting(None, help="What --pack made. Default: such a folder in the checkout.")
