"""Random heads of every kind, for the parity target unless a test changes them."""

import dataclasses
import json

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxdraft.drafters.config import DRAFT_IDS
from jaxdraft.drafters.eagle3.model import Drafter, Eagle3Config
from jaxdraft.models.architecture import LatentConfig
from jaxdraft.models.target import read_target_config
from jaxdraft.ops.rope import Rope
from tests.support.paths import PARITY

TARGET = read_target_config(str(PARITY / "target"))
KIMI = dataclasses.replace(
    TARGET, model_type="kimi_k2", architectures=("KimiK25ForConditionalGeneration",), windows=(None,) * 61
)
LATENT = LatentConfig(q_lora_rank=12, kv_lora_rank=8, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=5)
YARN = Rope(50000.0, "yarn", 16.0, 16, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
LLAMA3 = Rope(50000.0, "llama3", 8.0, 32, low_freq_factor=1.0, high_freq_factor=4.0)
LINEAR = Rope(50000.0, "linear", 4.0)


def head(target=TARGET, **changes):
    """`changes` are fields of the drafter's config, or of its layer's."""
    if changes.get("latent"):  # MLA has no use for these two, and its config does not hold them.
        heads = target.layer.num_heads
        changes |= {"num_kv_heads": heads, "head_dim": target.layer.hidden_size // heads}
    in_layer = {name: changes.pop(name) for name in list(changes) if hasattr(target.layer, name)}
    layer = dataclasses.replace(target.layer, **in_layer)
    plain = Eagle3Config(layer, (None,), (2, 4, 5), target.layer.hidden_size, target.vocab_size, 96)
    return dataclasses.replace(plain, **changes)


def random_arrays(shapes):
    rng = np.random.default_rng(0)

    def random(name, shape):
        if name.endswith("scale"):
            return rng.uniform(0.5, 1.5, shape)
        return rng.normal(size=shape) / (shape[0] ** 0.5 if name.endswith("kernel") else 1)

    return {name: random(name, shape).astype(np.float32) for name, shape in shapes.items()}


def random_weights(config):
    ids = np.random.default_rng(0).permutation(config.vocab_size)[: config.draft_vocab_size]
    return random_arrays(Drafter.weight_shapes(config)) | {DRAFT_IDS: np.sort(ids).astype(np.int32)}


def read_files(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write_files(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ascontiguousarray(t) for name, t in tensors.items()}, folder / "model.safetensors")
    return folder
