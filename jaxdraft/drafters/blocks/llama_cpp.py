"""Where llama.cpp would misread or refuse a block drafter."""

from collections.abc import Collection, Iterator

from jaxdraft.drafters.blocks.model import BlockConfig, DFlash2Config, DSparkConfig
from jaxdraft.drafters.engines import SHARED_WEIGHTS, ExportFormat
from jaxdraft.drafters.llama_cpp import Rules


def _problems(config: BlockConfig, format: ExportFormat, own_weights: Collection[str]) -> Iterator[str]:
    dspark, whole = isinstance(config, DSparkConfig), config.draft_vocab_size == config.vocab_size
    if format == "speculators" and (any(config.causal) or not dspark):
        yield "misread or refuse this drafter in speculators' format. Use --format hf."
    if len(set(config.causal)) > 1:
        yield "silently let causal layers attend both ways. Train with --sliding-window-non-causal."
    if not dspark and not whole:
        yield f"refuse a draft vocabulary in {config.title}. Leave --draft-vocab-size out."
    if not dspark and config.sample_from_anchor:
        yield "silently read the wrong slots. Train with --no-sample-from-anchor."
    if dspark and (not config.markov_rank or config.confidence_head != config.confidence_with_markov):
        yield "refuse DSpark without a Markov head, or with a confidence head that does not read it."
    if config.layer.hidden_size != config.target_hidden_size:
        yield "refuse a drafter whose hidden size is not the target's."
    k = config.selector_top_k if isinstance(config, DFlash2Config) else 0
    if k * (k + 1) > config.layer.hidden_size:
        yield f"refuse --selector-top-k {k}: its {k * (k + 1)} values a slot must fit the hidden size."
    for name in own_weights if dspark and whole else ():
        yield f"silently replace the drafter's own {SHARED_WEIGHTS[name]} with the target's."


RULES = Rules(_problems, ("default", "linear", "yarn"), taps_last=("DeepseekV4", "MiMoV2", "NemotronH"))
