"""An EAGLE-3 drafter's shape, and how settings give it."""

import dataclasses
from dataclasses import dataclass

from jaxdraft.config.head import HeadSettings
from jaxdraft.drafters.config import DrafterConfig
from jaxdraft.drafters.shape import new_layer, require_same_shape
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig

NORM_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


@dataclass(frozen=True)
class Eagle3Config(DrafterConfig):
    family = "eagle3"

    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    def facts(self) -> dict[str, str]:
        return super().facts() | {
            "Norm flags": ", ".join(f for f in NORM_FLAGS if getattr(self, f)) or "none"
        }


def new_config(
    settings: HeadSettings, target: TargetConfig, boundaries: tuple[int, ...], draft_vocab_size: int
) -> Eagle3Config:
    layers = settings.num_layers or 1
    window = _window(settings, layers)
    if window is None and settings.draft_arch != "mla":  # Engines give an MLA head no window.
        window = target.shared_window
    return Eagle3Config(
        layer=new_layer(settings, target),
        windows=(window or None,) * layers,
        boundaries=boundaries,
        target_hidden_size=target.layer.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        norm_before_fc=bool(settings.norm_before_fc),
        fc_norm=not settings.norm_before_fc if settings.fc_norm is None else settings.fc_norm,
        norm_before_residual=bool(settings.norm_before_residual),
        norm_output=settings.norm_output is not False,
    )


def check_pretrained(settings: HeadSettings, config: Eagle3Config, source: str) -> None:
    facts: dict[str, object] = {name: getattr(config, name) for name in NORM_FLAGS}
    given = dataclasses.replace(settings, sliding_window=_window(settings, config.num_layers))
    require_same_shape(given, config, facts | {"sliding_window": config.windows[0] or 0}, source)


def _window(settings: HeadSettings, layers: int) -> int | None:
    if not settings.full_attention_indices:
        return settings.sliding_window
    if set(settings.full_attention_indices) != set(range(layers)):
        raise UserError("--full-attention-indices must name every layer: engines give all layers one window.")
    return 0
