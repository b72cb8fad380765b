import sys
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdraft.devices import kernels
from jaxdraft.devices.kernels import HeadShape, autotune, choose_kernel, plan_kernel
from jaxdraft.errors import UserError
from jaxdraft.ops.blockwise import Blockwise

SHAPE = HeadShape(heads=2, kv_heads=1, key_size=16, value_size=16)
PLAIN, RIGHT = Blockwise(), Blockwise(query_block=16, key_block=32)
CARD = 101_376


@dataclass(frozen=True)
class Faulty:
    fault: str

    def forward(self, queries, context, ranges):
        if self.fault == "too large":
            raise RuntimeError("Shared memory size limit exceeded\nand a long story")
        attended = PLAIN.forward(queries, context, ranges)
        if self.fault == "one NaN":
            return attended._replace(output=attended.output.at[-1, 0, 0].set(jnp.nan))
        return attended

    def backward(self, queries, context, ranges, *rest):
        d_queries, d_context = PLAIN.backward(queries, context, ranges, *rest)
        if self.fault == "one key lost":
            d_context = d_context._replace(keys=d_context.keys.at[64].set(0))
        return d_queries, d_context


def try_out(kernel, forced=False):
    return autotune(kernel, PLAIN, SHAPE, "bfloat16", forced=forced, queries=32)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("too large", "(RuntimeError: Shared memory size limit exceeded)"),
        ("one NaN", "is wrong here"),
        ("one key lost", "its gradient of the keys"),
    ],
)
def test_a_faulty_kernel_is_never_used(fault, message, capsys):
    assert try_out(Faulty(fault)) is PLAIN
    assert message in capsys.readouterr().err
    with pytest.raises(UserError, match="Use --attention xla"):
        try_out(Faulty(fault), forced=True)


@pytest.mark.parametrize(
    ("seconds", "forced", "kernel", "name"),
    [(0.001, False, RIGHT, "pallas"), (0.003, False, PLAIN, "xla"), (0.003, True, RIGHT, "pallas")],
)
def test_the_faster_right_kernel_wins_unless_forced(seconds, forced, kernel, name, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_seconds", lambda kernel, trial: 0.002 if kernel is PLAIN else seconds)
    assert try_out(RIGHT, forced) is kernel
    said = capsys.readouterr().err
    assert f"using {name}" in said
    assert "2.00 ms with xla" in said


def test_the_fused_kernel_passes_its_audition(capsys):
    pytest.importorskip("jaxdraft.ops.fused", exc_type=ImportError)
    fused = plan_kernel("pallas", SHAPE, "bfloat16", None)
    assert try_out(fused, forced=True) is fused
    assert "The kernels agree" in capsys.readouterr().err


@pytest.mark.parametrize("choice", ["auto", "xla"])
def test_a_cpu_takes_blockwise_in_silence(choice, capsys):
    assert choose_kernel(choice, SHAPE, "float32", None) == Blockwise()
    assert capsys.readouterr().err == ""


def test_the_flag_overrides(capsys):
    pytest.importorskip("jaxdraft.ops.fused", exc_type=ImportError)
    assert choose_kernel("xla", SHAPE, "bfloat16", CARD).key_block > Blockwise().key_block
    assert not plan_kernel("auto", SHAPE, "bfloat16", CARD).interpret
    assert choose_kernel("pallas", SHAPE, "float32", None).interpret
    assert "very slow" in capsys.readouterr().err


@pytest.mark.parametrize("others", [[], [True], [True, False]])
def test_the_fused_kernel_is_used_only_if_every_host_takes_it(others, monkeypatch):
    pytest.importorskip("jaxdraft.ops.fused", exc_type=ImportError)
    monkeypatch.setattr(kernels, "autotune", lambda fused, *rest, forced: fused)
    if others:
        monkeypatch.setattr(kernels.multihost_utils, "process_allgather", lambda won: np.append(won, others))
    assert isinstance(choose_kernel("auto", SHAPE, "bfloat16", CARD), Blockwise) == (False in others)


def test_a_jax_without_the_triton_backend_falls_back(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jaxdraft.ops.fused", None)
    assert isinstance(choose_kernel("auto", SHAPE, "bfloat16", CARD), Blockwise)
    assert "Triton backend" in capsys.readouterr().err
    with pytest.raises(UserError, match="Use --attention xla"):
        choose_kernel("pallas", SHAPE, "bfloat16", CARD)
