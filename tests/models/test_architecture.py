import dataclasses
import json

import numpy as np
import pytest

from jaxdraft.config.drafter import HeadSettings
from jaxdraft.drafters.eagle3.family import EAGLE3
from jaxdraft.drafters.eagle3.model import Eagle3Config
from jaxdraft.drafters.eagle3.unroll import Unroll
from jaxdraft.drafters.objective import Totals
from jaxdraft.errors import UserError
from jaxdraft.models.architecture import TargetConfig
from jaxdraft.models.target import NotBuiltIn, load_target, read_target_config
from jaxdraft.ops.rope import Rope
from tests.support import tiny


def target(**changes):
    return TargetConfig.from_dict(tiny.CONFIG | changes, "tiny")


def test_five_layers_make_the_default_boundaries_collide():
    with pytest.raises(UserError, match=r"\[2, 2, 2\] collide.*--target-layer-ids"):
        target(num_hidden_layers=5).boundaries()
    assert target(num_hidden_layers=5).boundaries((1, 2, 5)) == (1, 2, 5)


@pytest.mark.parametrize("chosen", [(3, 2), (1, 1), (1, 99)])
def test_boundaries_ascend_within_the_target(chosen):
    with pytest.raises(UserError, match="must ascend"):
        target().boundaries(chosen)


def test_a_target_with_another_rope_gets_a_drafter_but_does_not_run_here(tmp_path):
    name = tiny.write_target(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 123.0})
    assert read_target_config(name).layer.rope == Rope(123.0)
    with pytest.raises(NotBuiltIn, match="longrope RoPE"):
        load_target(name, np.float32)


def test_a_heads_rope_is_the_targets_until_a_flag_replaces_it():
    scaled = target(rope_parameters={"rope_type": "linear", "factor": 4, "rope_theta": 50.0})
    yarn = '{"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 8}'
    for flags, rope in (
        ({}, Rope(50.0, "linear", 4)),
        ({"rope_theta": 7}, Rope(7.0)),
        ({"rope_scaling": yarn}, Rope(50.0, "yarn", 2, 8)),
    ):
        config = EAGLE3.new_config(HeadSettings(**flags), scaled, (1, 2, 3), 64)
        assert config.layer.rope == rope
        assert Eagle3Config.from_stored(json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"draft_arch": "mla"}, "has no MLA"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 7}, "needs an even one"),
        ({"rope_scaling": "yarn"}, "must be a JSON object"),
    ],
)
def test_a_head_that_cannot_be_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        EAGLE3.new_config(HeadSettings(**flags), target(), (1, 2, 3), 64)


def test_useful_flops_count_each_product_once():
    sizes = {"hidden_size": 8, "intermediate_size": 20, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = EAGLE3.new_config(HeadSettings(), target(**sizes, head_dim=4), (1, 2, 3), 50)
    fc, q, k, o, mlp, head = 24 * 8, 16 * 8, 16 * 4, 8 * 8, 3 * 8 * 20, 8 * 50
    unroll = Unroll(config, 2, loss=None, kernel=None, chunk_size=1, teacher_eps=0)

    def flops(tokens=0, trained=(0, 0), keys_seen=0, distinct=0):
        return unroll.useful_flops(False, tokens, Totals(0, 0, np.array(trained), 0, 0, keys_seen, distinct))

    # The projections that read [embedding, hidden] count as two halves.
    assert flops(tokens=1) == 4 * fc + 6 * 2 * k // 2
    assert flops(distinct=1) == 4 * (q + 2 * k) // 2
    assert flops(trained=(1, 0)) == 6 * (q // 2 + o + mlp) + 4 * head + 2 * head
    assert flops(trained=(0, 1)) == 6 * ((q + 2 * k) // 2 + o + mlp) + 4 * head
    assert flops(keys_seen=1) == 6 * 2 * (4 + 4)
