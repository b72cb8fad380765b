"""Block drafters in the real programs. Each test runs only if a variable names that program's Python."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdraft.backends.builtin import compute_examples
from jaxdraft.data.dataset import Sample
from jaxdraft.decode.generation import generate
from jaxdraft.drafters.blocks.model import BlockDrafter
from jaxdraft.drafters.config import DRAFT_IDS, EMBEDDING, LM_HEAD
from jaxdraft.export.load import load_drafter
from jaxdraft.export.save import export_drafter
from jaxdraft.models.target import load_target, read_target_head
from jaxdraft.ops.attention import MASKED
from tests.support import tiny
from tests.support.block_heads import dflash, dflash2, dspark, random_weights
from tests.support.heads import LLAMA3, TARGET, YARN
from tests.support.paths import PARITY
from tests.support.peers import peer

PROMPTS = np.random.default_rng(0).integers(3, 259, (4, 14)).tolist()
NEW_TOKENS = 26
MIXED = {"windows": (8, None), "causal": (True, False)}
SERVED = {
    "dflash-hf-causal-window": (dflash, "hf", {"windows": (8, 8), "causal": (True, True), "rope": YARN}),
    "dflash-speculators-full": (dflash, "speculators", {"boundaries": (0, 3, 6, 8), "draft_vocab_size": 200}),
    "dspark-hf-mixed": (dspark, "hf", MIXED | {"rope": LLAMA3}),
    "dspark-speculators-both-ways-window": (
        dspark,
        "speculators",
        {"windows": (8, 8), "sample_from_anchor": False, "draft_vocab_size": 200},
    ),
    "dflash2-hf-window": (dflash2, "hf", {"windows": (8, 8)}),
    "dflash2-speculators-three-taps": (dflash2, "speculators", {"conv_kernel_size": 3, "selector_top_k": 5}),
}
# The others share one gain, since vLLM's CPU build gives the context's keys the first layer's in all layers.
WITH_OWN_KEY_NORMS = "dspark-hf-mixed"


class Backbone(BlockDrafter):
    def given_previous(self, logits, outputs, previous):
        return logits


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The parity target's heads are too small for vLLM's kernels."""
    return load_target(tiny.write_target(tmp_path_factory.mktemp("target"), head_dim=32), "float32")


def own_replies(target, boundaries):
    replies = sorted(
        generate(target, enumerate(PROMPTS), max_new_tokens=NEW_TOKENS, slots=4), key=lambda reply: reply.key
    )
    texts = [np.concatenate([PROMPTS[reply.key], reply.token_ids]) for reply in replies]
    return list(compute_examples(target, [Sample(text, text >= 0) for text in texts], boundaries))


def half_learned(config, target, examples, own_key_norms):
    """Weights that know these replies in part, so that a misread drafter gives other counters."""
    weights, ends = random_weights(config), read_target_head(target.config.name)
    ids, start = weights[DRAFT_IDS], len(PROMPTS[0]) - 1
    fixed = {EMBEDDING: ends.embedding, LM_HEAD: ends.head[ids].T, DRAFT_IDS: ids}
    if not own_key_norms:
        fixed |= {name: weights["layers.0.self_attn.k_norm.scale"] for name in weights if "k_norm" in name}
    tokens = np.stack([example.token_ids[1:] for example in examples])
    states = np.stack([example.aux_states[:-1] for example in examples])
    ahead = np.arange(1, config.draft_tokens + 1)[:, None] + np.arange(start, tokens.shape[1])
    wanted = (
        np.pad(tokens, [(0, 0), (0, config.draft_tokens)], constant_values=-1)[:, ahead, None] == ids
    ) * 1.0
    adam = optax.adam(0.01)

    def loss(trained):
        logits, plain = (
            jax.vmap(kind.build(config, trained | jax.device_put(fixed)))(tokens, states)[:, :, start:]
            for kind in (BlockDrafter, Backbone)
        )
        right = jax.nn.one_hot(logits.argmax(-1), len(ids)) * wanted
        # A token that a selector rules out must first become a candidate.
        losses = optax.softmax_cross_entropy(jnp.where(logits > MASKED, logits, plain), wanted)
        return losses.mean(), right.sum() / wanted.sum()

    @jax.jit
    def step(trained, state):
        gradients, accuracy = jax.grad(loss, has_aux=True)(trained)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(trained, updates), state, accuracy

    trained = {name: weight for name, weight in weights.items() if name not in fixed}
    state = adam.init(trained)
    for _ in range(100):
        trained, state, accuracy = step(trained, state)
        if accuracy > 0.65:
            break
    return jax.device_get(trained) | fixed


@pytest.mark.parametrize("case", SERVED)
def test_vllm_counts_what_eval_counts(case, target, tmp_path, jaxdraft):
    vllm, (family, format, changes) = peer("vllm", "acceptance_in_vllm.py"), SERVED[case]
    triton = os.environ.get("JAXDRAFT_TRITON", "") if family is not dflash else ""
    if family is not dflash and not triton:
        pytest.skip("JAXDRAFT_TRITON is not set")
    config, name, drafter = family(target.config, **changes), target.config.name, tmp_path / "drafter"
    examples = own_replies(target, config.boundaries)
    weights = half_learned(config, target, examples, case == WITH_OWN_KEY_NORMS)
    export_drafter(config, weights, target.config, tmp_path / "first", "hf", "float32")
    jaxdraft(
        "export",
        "--checkpoint",
        tmp_path / "first",
        "--save-path",
        drafter,
        "--format",
        format,
        "--dtype",
        "float32",
    )
    records = [{"input_ids": [*prompt, 3], "loss_mask": [0] * len(prompt) + [1]} for prompt in PROMPTS]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "ids.json").write_text(json.dumps(PROMPTS))
    flags = ["--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens", NEW_TOKENS, "--json"]
    ours = json.loads(jaxdraft("eval", "--target", name, "--drafter", drafter, *flags).out)

    variables = {"JAXDRAFT_TRITON": triton, "JAXDRAFT_OWN_KEY_NORMS": "1" * (case == WITH_OWN_KEY_NORMS)}
    printed = vllm(
        name, drafter, tmp_path / "ids.json", str(NEW_TOKENS), str(config.draft_tokens), **variables
    )

    theirs = json.loads(next(line for line in printed.splitlines() if line.startswith('{"num_drafts"')))
    print(case, ours["acceptance_length"], ours["accepted_per_position"], theirs["accepted_per_position"])
    for counter in ("num_drafts", "accepted_per_position"):
        assert theirs[counter] == ours[counter]
    assert 1.5 < ours["acceptance_length"] < config.draft_tokens + 0.5
    module = Backbone.build(config, jax.device_put(weights))
    logits = jax.jit(lambda *sample: module(*sample))(examples[0].token_ids[1:], examples[0].aux_states[:-1])
    served = np.array(theirs["first_block"])[config.first_slot :] @ weights[LM_HEAD]
    np.testing.assert_allclose(served, logits[:, len(PROMPTS[0]) - 1], atol=2e-4)


def test_speculators_gives_the_expected_loss_on_our_exports(tmp_path):
    speculators, cases = (
        peer("speculators", "blocks_in_speculators.py"),
        sorted((PARITY / "blocks").iterdir()),
    )
    for case in cases:  # By way of the other format, so that nothing of the fixture's own config is left.
        folder = tmp_path / case.name
        export_drafter(*load_drafter(case, TARGET.name), TARGET, folder, "hf", "float32")
        export_drafter(*load_drafter(folder), TARGET, folder, "speculators", "float32")

    pairs = [part for case in cases for part in (tmp_path / case.name, case / "expected.json")]
    printed = speculators(PARITY / "samples.safetensors", *pairs)

    expected = [json.loads((case / "expected.json").read_text())["loss"] for case in cases]
    np.testing.assert_allclose(json.loads(printed.splitlines()[-1]), expected, rtol=1e-5)
