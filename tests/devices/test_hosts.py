import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxdraft import console
from jaxdraft.config.training import HostSettings
from jaxdraft.devices import hosts
from jaxdraft.errors import UserError
from jaxdraft.sharding import device_mesh


def test_a_hung_first_collective_ends_the_process_with_the_remedy():
    script = "import time, jaxdraft.devices.hosts as h; h.check_collective(lambda: time.sleep(500), 0.1)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=400)
    assert ended.returncode == 2 and "NCCL_P2P_DISABLE=1" in ended.stderr and "Traceback" not in ended.stderr


def test_a_wrong_first_collective_names_the_remedy():
    with pytest.raises(UserError, match="NCCL_P2P_DISABLE=1"):
        hosts.check_collective(lambda: False, 500)


def test_a_failed_first_collective_has_its_remedy_on_a_line_of_its_own():
    def fail():
        raise hosts.jax.errors.JaxRuntimeError("NCCL failed\nin a ring")

    with pytest.raises(UserError) as raised:
        hosts.check_collective(fail, 500)
    failure, detail, remedy = console.message_of(raised.value).split("\n")
    assert failure.endswith("NCCL failed") and detail == "in a ring" and "NCCL_P2P_DISABLE=1" in remedy


def test_the_first_exchange_is_large_is_checked_and_says_its_rate(monkeypatch, capsys):
    assert hosts.exchange_rate(device_mesh()) > 0 and "4 devices exchange" in capsys.readouterr().err
    scatter = hosts.jax.lax.psum_scatter
    # As NCCL 2.26 does, this fails only beyond 512 KiB.
    monkeypatch.setattr("jax.lax.psum_scatter", lambda x, *a, **k: scatter(x.at[2**17 :].set(0), *a, **k))
    assert hosts.exchange_rate(device_mesh()) is None


def test_under_srun_slurm_supplies_the_hosts(monkeypatch):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(hosts, "local_device_ids", lambda: [2, 3])
    for tasks in ("1", "2"):
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
        assert hosts.start_devices(HostSettings()).size == 4
    assert calls == [{"cluster_detection_method": "slurm", "local_device_ids": [2, 3]}]


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UserError, match="Leave torchrun out"):
        hosts.start_devices(HostSettings())


def test_free_memory_leaves_out_what_a_server_holds(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 88, "pool_bytes": 10, "bytes_in_use": 1}

    monkeypatch.setattr("jax.local_devices", lambda: [Card(), Card()])
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", np.array)
    for unclaimed, wanted in (([], 87), ([85, 85], 87), ([85, 5], 14)):
        monkeypatch.setattr(hosts, "_unclaimed_bytes", lambda unclaimed=unclaimed: unclaimed)
        assert hosts.free_device_bytes() == wanted


def test_every_host_plans_for_the_tightest_ones_memory(monkeypatch):
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", lambda own: np.array([own, 70, 90]))
    assert hosts.free_device_bytes() == 70


def test_a_card_that_a_server_holds_is_named_before_the_exchange(monkeypatch):
    def card(number, limit, pool=0):
        stats = {"bytes_limit": limit * 10**9, "pool_bytes": pool * 10**9}
        return SimpleNamespace(local_hardware_id=number, memory_stats=lambda: stats)

    monkeypatch.setattr(hosts, "exchange_rate", lambda mesh: pytest.fail("it allocated first"))
    monkeypatch.setattr(hosts, "_unclaimed_bytes", lambda: [94 * 10**9, 8 * 10**9])
    monkeypatch.setattr("jax.local_devices", lambda: [card(0, 88), card(1, 88)])
    with pytest.raises(UserError, match=r"holds GPU 1.*server"):
        hosts.start_devices(HostSettings())
    for second in card(1, 88, pool=88), card(1, 7):  # Our own pool, and a share that the user chose.
        monkeypatch.setattr("jax.local_devices", lambda second=second: [card(0, 88), second])
        hosts.require_free_gpus()
