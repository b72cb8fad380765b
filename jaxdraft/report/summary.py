"""What a planned run and each of its inputs amount to, for `plan` and for the lines before step 1."""

from dataclasses import dataclass

import numpy as np

from jaxdraft import console
from jaxdraft.config.training import RowSettings
from jaxdraft.data.dataset import Dataset, SampleIndex
from jaxdraft.data.schedule import DataSchedule, Split, usable_samples
from jaxdraft.storage.inputs import OpenInputs
from jaxdraft.storage.vocabulary import coverage

_LOW_FILL, _LOW_COVERAGE = 0.9, 0.97
_IDLE_DEVICES = 0.15


@dataclass(frozen=True)
class Share:
    name: str
    weight: float | None  # None for a validation set
    samples: int  # to train on, each counted once
    validation_samples: int
    supervised_tokens: int  # this and the next are for the first epoch
    share: float

    def text(self) -> str:
        if self.weight is None:
            return f"  {self.name}: {self.validation_samples:,} samples to validate on"
        return (
            f"  {self.name}: {self.share:.1%} of the supervised tokens ({self.supervised_tokens:,} an "
            f"epoch), from {self.samples:,} samples at weight {self.weight:g}; "
            f"{self.validation_samples:,} held out"
        )


def shares_of(data: OpenInputs, split: Split, data_schedule: DataSchedule) -> tuple[Share, ...]:
    """Empty for a single input that an epoch has once."""
    if [each.weight for each in data.inputs] == [1]:
        return ()
    epoch, owners, count = data_schedule.first_epoch, data.owners, len(data.inputs)
    placed = epoch.segments[epoch.order]
    tokens = np.bincount(owners[placed.sample], placed.targets[:, 0], count)
    trained, held = (np.bincount(owners[part], minlength=count).tolist() for part in split)
    return tuple(
        Share(each.name, each.weight, trained[n], held[n], int(tokens[n]), float(tokens[n] / tokens.sum()))
        for n, each in enumerate(data.inputs)
    )


@dataclass(frozen=True)
class Coverage:
    """The share of reply tokens that are in the draft vocabulary."""

    size: int
    share: float
    held_out: float | None  # A vocabulary that was counted on the training samples suits those best.

    @classmethod
    def of(cls, samples: Dataset, split: Split, draft_ids: np.ndarray, vocab_size: int) -> "Coverage":
        if len(draft_ids) == vocab_size:
            return cls(vocab_size, 1.0, None)
        held_out = coverage(samples, split.validation, draft_ids) if len(split.validation) else None
        return cls(len(draft_ids), coverage(samples, np.sort(np.concatenate(split)), draft_ids), held_out)

    def text(self) -> str:
        held_out = "" if self.held_out is None else f" ({self.held_out:.1%} in the held-out samples)"
        text = f"The draft vocabulary of {self.size:,} covers {self.share:.1%} of the reply tokens{held_out}."
        advice = " The others are never drafted; a larger --draft-vocab-size adds them."
        return text + advice if self.share < _LOW_COVERAGE else text


@dataclass(frozen=True)
class Summary:
    samples: int
    validation_samples: int
    unsupervised_samples: int
    dropped_tokens: (
        int  # of samples and segments that have no target, or are neither trained nor validated on
    )
    split_samples: int
    tokens: int  # this and the next three are for one epoch
    supervised_tokens: int
    rows: int
    fill: float
    steps_per_epoch: int
    steps: int
    idle_share: float  # of the devices' microbatches, for want of a row
    inputs: tuple[Share, ...] = ()

    @classmethod
    def of(
        cls,
        index: SampleIndex,
        split: Split,
        data_schedule: DataSchedule,
        devices: int,
        inputs: tuple[Share, ...] = (),
    ) -> "Summary":
        epoch, used = data_schedule.first_epoch, usable_samples(index)
        kept_tokens = (epoch.segments.stop - epoch.segments.own).sum()
        lengths = np.maximum(index.lengths - 1, 0)
        step_rows = np.diff(data_schedule.step_ends, prepend=data_schedule.start.row)
        slots = int((-(-step_rows // devices)).sum()) * devices
        return cls(
            samples=len(split.training),
            validation_samples=len(split.validation),
            unsupervised_samples=len(lengths) - len(used),
            dropped_tokens=int(lengths.sum() - lengths[split.validation].sum() - kept_tokens),
            split_samples=len(np.unique(epoch.segments.sample[epoch.segments.own > 0])),
            tokens=int(epoch.tokens.sum()),
            supervised_tokens=int(epoch.targets[:, 0].sum()),
            rows=len(epoch),
            fill=epoch.fill,
            steps_per_epoch=data_schedule.steps_per_epoch,
            steps=data_schedule.last_step,
            idle_share=1 - int(step_rows.sum()) / slots if slots else 0.0,
            inputs=inputs,
        )

    def text(self) -> str:
        return console.Lines(
            f"{self.samples:,} samples to train on ({self.tokens:,} tokens, "
            f"{self.supervised_tokens / self.tokens:.0%} supervised) and {self.validation_samples:,} to "
            "validate on.",
            *(share.text() for share in self.inputs),
            f"{self.rows:,} rows an epoch, fill {self.fill:.1%}; {self.steps_per_epoch:,} "
            f"steps an epoch, {self.steps:,} in all.",
        )

    def warn(self, settings: RowSettings) -> None:
        if self.fill < _LOW_FILL:
            console.warn(f"fill is only {self.fill:.1%}, because {self._cause_of_low_fill(settings)}")
        if self.split_samples:
            console.warn(
                f"{self.split_samples:,} samples are longer than a row and are split. All their targets are "
                "trained on, but the later segments lose context; a larger --total-seq-len keeps it."
            )
        if self.unsupervised_samples:
            console.warn(f"{self.unsupervised_samples:,} samples have no supervised token, and are left out.")
        if len(weights := [each.weight for each in self.inputs if each.weight]) > 1 and min(weights) > 1:
            console.warn(
                f"--data-weights count passes, not shares: every sample is trained on {min(weights):g} times "
                "or more in each epoch."
            )
        if self.idle_share > _IDLE_DEVICES:
            console.warn(
                f"devices have no row {self.idle_share:.0%} of the time. Use a shorter --total-seq-len, a "
                "larger batch, or a --rows-per-step that is a multiple of the device count."
            )

    def _cause_of_low_fill(self, settings: RowSettings) -> str:
        drawn = sum(each.samples * (each.weight or 0) for each in self.inputs) or self.samples
        length, mean = settings.total_seq_len, self.tokens / drawn
        if settings.batch_size and self.rows > 1 and settings.batch_size * mean < 2 * length:
            return (
                f"--batch-size {settings.batch_size} caps the samples in a row of {length:,} tokens, and "
                f"they average {mean:,.0f}. Leave it out; --tokens-per-step sets the optimizer's batch."
            )
        if self.rows * (1 - self.fill) < 1:
            return f"the data is too little for rows of {length:,} tokens. Lower --total-seq-len."
        return f"samples of about {mean:,.0f} tokens leave gaps in rows of {length:,}. Raise --total-seq-len."
