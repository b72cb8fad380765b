"""Where llama.cpp would misread or refuse an EAGLE-3 drafter."""

from collections.abc import Collection, Iterator

from jaxdraft.drafters.eagle3.model import Eagle3Config
from jaxdraft.drafters.engines import ExportFormat
from jaxdraft.drafters.llama_cpp import Rules


def _problems(config: Eagle3Config, format: ExportFormat, own_weights: Collection[str]) -> Iterator[str]:
    if config.fc_norm:
        yield "refuse fc_norm. Train a new drafter with --llama-cpp."
    if config.norm_output:
        yield "silently ignore norm_output. Train with --no-norm-output."
    if any(config.windows):
        yield "silently ignore the sliding window. Train with --sliding-window 0."
    if config.num_layers > 1 or config.layer.qk_norm or config.layer.latent:
        yield "refuse all but one layer of --draft-arch llama."
    if len(config.boundaries) != 3:
        yield f"refuse {len(config.boundaries)} boundaries. Give three as --target-layer-ids."


RULES = Rules(
    _problems,
    scalings=("default", "linear", "llama3", "yarn"),
    taps_last=("GptOss",),
    defaults={"norm_before_fc": True, "fc_norm": False, "norm_output": False, "sliding_window": 0},
)
