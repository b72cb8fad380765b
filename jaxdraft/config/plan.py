"""Settings of the command that plans a job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxdraft.config.common import ResultSettings
from jaxdraft.config.declare import Settings, setting
from jaxdraft.config.export import FormatSettings
from jaxdraft.config.extract import StorageSettings
from jaxdraft.config.sampling import GenerationSettings
from jaxdraft.config.train import RecipeSettings
from jaxdraft.config.turns import TurnSettings
from jaxdraft.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ForecastSettings(Settings):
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


@dataclass(frozen=True, kw_only=True)
class PlanSettings(
    ForecastSettings,
    TurnSettings,
    FormatSettings,
    GenerationSettings,
    RecipeSettings,
    StorageSettings,
    ResultSettings,
):
    """Say what a job will take: rows, steps, disk, memory, rotations and hours."""

    data_path: tuple[Path, ...] | None = setting(
        None, help="Features or prepared data, if there are any yet: one input or more.", adds=True
    )
    save_path: Path | None = setting(
        None, help="If this folder holds a run, plan for resuming it. Nothing is written."
    )
    prompts: str | None = setting(None, help="The held-out prompts that `run` will end with, to check them.")
    gpu: Literal["rtx-pro-6000", "h100", "h200", "b200", "a100", "l40s", "rtx-5090"] = setting(
        "rtx-pro-6000", help="The card to compile the step for."
    )
    devices: int = setting(1, help="How many cards.", minimum=1)
    save_hlo: Path | None = setting(None, help="A folder for each program's optimized HLO, as *.hlo.")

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
