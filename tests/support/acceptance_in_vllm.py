"""Run by vLLM's Python: TARGET DRAFTER PROMPTS NEW_TOKENS [DRAFT_TOKENS]. Prints replies and counters.

The drafter is served as its model card says. Two variables work around the CPU build:
JAXDRAFT_TRITON names a folder that holds Triton, whose interpreter then runs the second model runner.
JAXDRAFT_OWN_KEY_NORMS gives each layer of a block drafter its own norm for the context's keys.
"""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace


def interpret_triton(folder):
    sys.path.append(folder)
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.backends

    idle = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False), compiler=None)
    triton.backends.backends["cpu"] = idle


def give_layers_their_key_norms():
    import torch
    from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

    def normalize(self, keys):
        normed = torch.nn.functional.rms_norm(keys, keys.shape[-1:], eps=self._rms_norm_eps)
        return normed * self._k_norm_weights[:, None, None]

    DFlashQwen3Model._normalize_context_k = normalize


def first_block(engine, request, sampling):
    """The outputs of every slot of the block that follows a prompt."""
    from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM

    outputs, forward = [], DFlashQwen3ForCausalLM.forward

    def recording(*arguments, **named):
        output = forward(*arguments, **named)
        outputs.append(output.tolist())
        return output

    DFlashQwen3ForCausalLM.forward = recording
    engine.generate(request, sampling)
    return outputs[0]


def main(target, drafter, prompts, new_tokens, draft_tokens=None):
    if triton := os.environ.get("JAXDRAFT_TRITON"):
        interpret_triton(triton)
    if os.environ.get("JAXDRAFT_OWN_KEY_NORMS"):
        give_layers_their_key_norms()
    from vllm import LLM, SamplingParams

    card = (Path(drafter) / "README.md").read_text()
    speculative = json.loads(re.search(r"--speculative-config '(.*)'", card)[1]) | {"model": drafter}
    if draft_tokens:
        speculative["num_speculative_tokens"] = int(draft_tokens)
    engine = LLM(
        target,
        dtype="float32",
        max_model_len=1024,
        enforce_eager=True,
        enable_prefix_caching=False,
        disable_log_stats=False,
        speculative_config=speculative,
    )
    requests = [{"prompt_token_ids": ids} for ids in json.loads(Path(prompts).read_text())]
    replies = engine.generate(requests, SamplingParams(temperature=0, max_tokens=int(new_tokens)))
    counters = {metric.name.removeprefix("vllm:spec_decode_"): metric for metric in engine.get_metrics()}
    figures = {
        "num_drafts": counters["num_drafts"].value,
        "accepted_per_position": list(counters["num_accepted_tokens_per_pos"].values),
        "replies": [list(reply.outputs[0].token_ids) for reply in replies],
    }
    if "[eagle3," not in card:
        figures["first_block"] = first_block(engine, requests[0], SamplingParams(temperature=0, max_tokens=2))
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
