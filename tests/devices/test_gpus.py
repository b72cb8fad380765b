import os
import re
import subprocess
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import triton

from jaxdraft.config.commands import PlanSettings
from jaxdraft.devices import gpus
from jaxdraft.devices.gpus import GPUS, absent_devices, recognise, shared_memory
from jaxdraft.errors import UserError
from tests.support.gpus import needs_plan_extra


def run_python(script):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("device_kind", "name"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX 6000 Ada Generation", None),
        ("cpu", None),
    ],
)
def test_cards_are_recognised_by_the_drivers_name(device_kind, name):
    assert getattr(recognise(SimpleNamespace(device_kind=device_kind)), "name", None) == name


def test_shared_memory_comes_from_the_driver_then_the_table():
    h100 = {"platform": "gpu", "device_kind": "NVIDIA H100 PCIe"}
    assert shared_memory(SimpleNamespace(**h100, shared_memory_per_block_optin=1234)) == 1234
    assert shared_memory(SimpleNamespace(**h100)) == 232_448
    assert shared_memory(SimpleNamespace(platform="gpu", device_kind="NVIDIA Z1")) == 101_376
    assert shared_memory(jax.devices("cpu")[0]) is None


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_the_table_agrees_with_xlas_description(gpu):
    description = gpus.description(gpu)
    assert f"shared_memory_per_block_optin: {gpu.shared_memory}\n" in description
    assert f"major: {gpu.compute_capability.split('.')[0]}\n" in description


@needs_plan_extra
@pytest.mark.parametrize("name", GPUS)
def test_absent_devices_are_the_card_named_and_take_a_pallas_kernel(name):
    def copy(source, result):
        result[...] = source[...]

    devices = absent_devices(name, 3)
    assert [recognise(device) for device in devices] == [GPUS[name]] * 3
    mesh = jax.sharding.Mesh(devices[:1], ("x",))
    vector = jax.ShapeDtypeStruct((64,), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    kernel = pallas.pallas_call(
        copy, jax.ShapeDtypeStruct((64,), "float32"), compiler_params=triton.CompilerParams()
    )
    with gpus.compiling_for(mesh):
        assert "gpu.triton" in jax.jit(kernel).lower(vector).compile().as_text()


def test_plan_offers_every_card_and_no_rate_passes_its_peak():
    assert typing.get_args(typing.get_type_hints(PlanSettings)["gpu"]) == tuple(GPUS)
    for gpu in GPUS.values():
        bandwidth = int(re.search(r"memory_bandwidth: (\d+)", gpus.description(gpu))[1])
        assert gpu.rates.attention < gpu.rates.bfloat16 < gpu.peak_flops and gpu.rates.memory < bandwidth


def test_an_unknown_card_is_refused_with_the_choices():
    with pytest.raises(UserError, match=r"'v100'\. Choose from rtx-pro-6000, h100"):
        absent_devices("v100", 1)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="the plugin is deferred only without a card")
class TestWithoutACard:
    START = "from jaxdraft.devices.cuda_plugin import defer_cuda_plugin; defer_cuda_plugin()\n"

    def test_a_missing_plugin_names_the_extra(self):
        hidden = "import sys; sys.modules['jax_plugins.xla_cuda12'] = None\n"
        done = run_python(
            hidden + self.START + "from jaxdraft.devices import gpus; gpus.absent_devices('h100', 1)"
        )
        assert "UserError" in done.stderr.splitlines()[-1]
        assert "jaxdraft[plan]" in done.stderr.splitlines()[-1]

    @needs_plan_extra
    def test_running_on_the_cpu_and_then_compiling_logs_nothing(self):
        done = run_python(
            self.START
            + """
import jax
from jaxdraft.devices.gpus import absent_devices
print(jax.numpy.ones(2).sum())
defer_cuda_plugin()
mesh = jax.sharding.Mesh(absent_devices("h100", 1), ("x",))
square = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
print(jax.jit(lambda x: x @ x).lower(square).compile().memory_analysis().output_size_in_bytes)
"""
        )
        assert (done.stdout, done.stderr) == ("2.0\n16384\n", "")
