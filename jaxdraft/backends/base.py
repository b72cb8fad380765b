"""`Backend`, which is all that a job knows of what runs the target.

A server does not say which layers it taps, and its model's name proves nothing. Its states for a fixed probe
prompt show both, so stores and runs record those, and refuse a backend that gives others.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from jaxdraft import hub
from jaxdraft.backends.command import with_states_command
from jaxdraft.config.commands import EvalSettings, ExtractSettings, PlanSettings, PrepareSettings, RunSettings
from jaxdraft.config.target import GenerationSettings, HeadConfig
from jaxdraft.config.training import TrainSettings
from jaxdraft.data import fingerprint
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, Sample, stray_id
from jaxdraft.decode.generation import Reply
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig, describe_target
from jaxdraft.models.target import Target
from jaxdraft.storage.prepared import Prepared
from jaxdraft.text.chat import Chat
from jaxdraft.text.prepare import Prompts

BackendSettings = PrepareSettings | ExtractSettings | TrainSettings | EvalSettings | PlanSettings
OnRefusal = Callable[[int, BadSample], None]

# Longer than a block of vLLM's prefix cache. The first tokens' states are alike in all layers, and unused.
_PROBE_TOKENS, _USED_PROBE_TOKENS = 24, 16


class Backend(ExitStack, ABC):
    """Runs the target for one stage. It starts at its first work, and stops when it is closed.

    Its states are those at `boundaries`, and the last. With `reply_states`, its replies have them too.
    """

    holds_gpus = False  # The user starts and stops it, so it may hold the GPUs at any time.
    needs_free_gpus = False  # jaxdraft starts it as another process, so this one must leave the GPUs alone.
    has_states_at_hand = False  # A reply's states cost nothing more than the reply.
    pads_end_token = False  # In a reply's states, the end token's row is only padding.

    def __init__(self, settings: BackendSettings, boundaries: tuple[int, ...], reply_states: bool) -> None:
        super().__init__()
        self.settings, self.boundaries, self.reply_states = settings, boundaries, reply_states

    @staticmethod
    @abstractmethod
    def is_chosen(settings: BackendSettings) -> bool: ...

    @abstractmethod
    def generate(
        self, settings: GenerationSettings, chat: Chat, prompts: Prompts, on_refusal: OnRefusal
    ) -> Iterator[Reply]:
        """Yields a reply to each prompt, in the order that they end. A refused one gets no tokens."""

    @abstractmethod
    def hidden_states(
        self, samples: Iterable[tuple[int, Sample]]
    ) -> Iterator[tuple[int, Example | BadSample]]:
        """Yields each sample's number with its example, in any order. The states are not yet checked."""

    def probe(self) -> str:
        """The record of its states for the probe prompt. Asking for it starts the backend."""
        return self._probe

    @cached_property
    def _probe(self) -> str:
        ((_, example),) = self.hidden_states([(0, probe_sample(self.config))])
        if isinstance(example, BadSample):
            raise UserError(f"{self.config.name} gives no states for a few token ids: {example}.")
        return probe_record(example)

    def check(self, job: RunSettings | PlanSettings, target: TargetConfig) -> None:
        """Raises for whatever would stop the job, as far as that shows without starting."""

    def require_runnable(self) -> None:
        """For a job that will need the target. Raises if its config shows that this backend cannot run it."""

    def measured_head(self) -> HeadConfig | None:
        """If the backend can measure it, which starts the backend. Features record it for their teacher."""
        return None

    def has_own_drafter(self) -> bool:
        """Whether it may speculate by itself, so that `eval` counts its drafts."""
        return False

    def jax_target(self) -> Target | None:
        """The model, if it is in this process, where `eval` can decode with a drafter."""
        return None

    def flags(self) -> list[str]:
        """Those that choose this backend in a command that is recorded. They hold no secret."""
        return []

    @cached_property
    def config(self) -> TargetConfig:
        return describe_target(self.settings.target)

    @property
    def info(self) -> FeatureInfo:
        return source_info(self.config, self.boundaries)

    def require_probe(self, recorded: str | None, owner: object) -> str:
        """Starts, and refuses to give other states than `owner` has recorded. Returns the record to keep."""
        found = self.probe()
        if recorded and (difference := probe_difference(recorded, found, self.boundaries)):
            raise self.other_states(owner, difference)
        return recorded or found

    def other_states(self, owner: object, difference: str) -> UserError:
        return UserError(
            f"{self.config.name} does not give the states that {owner} was begun with: {difference}. "
            "Restore its weights and --dtype, or choose another --save-path."
        )

    def with_states_command(self, message: str) -> str:
        """Adds the command that starts a server of these states."""
        return with_states_command(message, self.config, self.boundaries)


def probe_sample(config: TargetConfig) -> Sample:
    """Scattered ids from the start of the vocabulary, far from the ones that stand for images."""
    steps = np.arange(min(_PROBE_TOKENS, config.max_positions))
    token_ids = (97 * steps**2 + 389 * steps + 300) % min(config.vocab_size, 8000)
    return Sample(token_ids.astype(np.int32), np.ones(len(steps), bool))


def probe_record(example: Example) -> str:
    """The probe prompt's states, projected on a few fixed directions, as 5 kB of text."""
    states = fingerprint.states_of(example)[-_USED_PROBE_TOKENS:]
    return fingerprint.probe_as_text(fingerprint.project(states, b"control", fingerprint.PROBE_DIRECTIONS))


def probe_difference(recorded: str, found: str, boundaries: Sequence[int]) -> str | None:
    """How two records differ, if by more than rounding does."""
    if len(recorded) != len(found):
        return "their number differs"
    before, now = (fingerprint.probe_from_text(text, len(boundaries)) for text in (recorded, found))
    return fingerprint.difference(before, now, boundaries)


def source_info(config: TargetConfig, boundaries: tuple[int, ...]) -> FeatureInfo:
    return FeatureInfo(
        target=config.name,
        boundaries=boundaries,
        num_boundaries=len(boundaries),
        hidden_size=config.layer.hidden_size,
        last_state_normed=False,
        dtype=BFLOAT16,
    )


def require_prepared_for(config: TargetConfig, prepared: Prepared) -> None:
    if not hub.same_model(prepared.target, config.name, prepared.target_fingerprint):
        raise UserError(
            f"{prepared.folder} was prepared for {hub.other_model(prepared.target, config.name)}. Pass the "
            "--target that it was prepared for, or prepare the data again for this one."
        )


def unfit(sample: Sample, config: TargetConfig) -> BadSample | None:
    """Why the target cannot read this sample, if it cannot."""
    token_ids = sample.token_ids
    if not 0 < len(token_ids) <= config.max_positions:
        return BadSample(
            f"it has {len(token_ids):,} tokens, and the target reads 1 to {config.max_positions:,}"
        )
    if (stray := stray_id(token_ids, config.vocab_size)) is not None:
        return BadSample(f"its token id {stray} is outside the vocabulary of {config.vocab_size:,}")
    return None
