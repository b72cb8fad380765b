"""Where new features come from: the built-in target, or a server."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Protocol

from jaxdraft import console, hub, sharding
from jaxdraft.backends.builtin import compute_examples, probe_of
from jaxdraft.backends.client import Server
from jaxdraft.backends.command import warn_of_boundaries, with_states_command
from jaxdraft.backends.vllm import ServedStates
from jaxdraft.data.codecs import BFLOAT16
from jaxdraft.data.dataset import Example, FeatureInfo, Sample, stray_id
from jaxdraft.devices.kernels import Choice
from jaxdraft.errors import BadSample, UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import load_target
from jaxdraft.storage.prepared import Prepared


class Source(Protocol):
    @property
    def control(self) -> str:
        """The record of its states for the control prompt."""

    def examples(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[tuple[int, Example | BadSample]]:
        """Yields each sample's number with its example, in any order. The states are not yet checked."""

    def close(self) -> None: ...


class _BuiltinStates:
    def __init__(
        self, config: TargetConfig, boundaries: tuple[int, ...], dtype: str, attention: Choice
    ) -> None:
        try:
            self._target = load_target(config.name, sharding.compute_dtype(dtype), attention)
        except UserError as error:
            message = f"{console.message_of(error)} A server for these features is started like this:"
            raise UserError(with_states_command(message, config, boundaries)) from None
        self._boundaries = boundaries

    @cached_property
    def control(self) -> str:
        return probe_of(self._target, self._boundaries)

    def examples(self, samples: Iterable[tuple[int, Sample]]) -> Iterator[tuple[int, Example]]:
        numbered, again = itertools.tee(samples)
        examples = compute_examples(self._target, (sample for _, sample in again), self._boundaries)
        return zip((number for number, _ in numbered), examples, strict=True)

    def close(self) -> None:
        del self._target


def open_source(
    config: TargetConfig,
    boundaries: tuple[int, ...],
    server: Server | None,
    dtype: str,
    attention: Choice = "auto",
) -> Source:
    """Tries the server, or loads the built-in target to compute in `--dtype`."""
    if server is None:
        return _BuiltinStates(config, boundaries, dtype, attention)
    warn_of_boundaries(config, boundaries)
    return ServedStates(server, config, boundaries)


def other_states(
    made: str, difference: str, config: TargetConfig, boundaries: tuple[int, ...], served: bool
) -> UserError:
    """The refusal of a source whose states are not those that `made` was begun with."""
    source = "The server" if served else config.name
    message = f"{source} does not give the states that {made} was begun with: {difference}."
    if not served:
        return UserError(f"{message} Restore its weights and --dtype, or choose another --save-path.")
    message += " Choose another --save-path, or start the server with the same model and layers as before:"
    return UserError(with_states_command(message, config, boundaries))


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
