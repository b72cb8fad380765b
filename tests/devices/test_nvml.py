import sys
from types import SimpleNamespace

from jaxdraft.devices import hosts


def test_cards_are_found_by_their_address_and_not_by_cudas_order(monkeypatch):
    addresses, free = [b"0000:C1:00.0", b"0000:01:00.0"], {b"0000:01:00.0": 10, b"0000:C1:00.0": 90}
    cuda = SimpleNamespace(
        cuDeviceGet=lambda card, number: setattr(card._obj, "value", number),
        cuDeviceGetPCIBusId=lambda buffer, size, card: setattr(buffer, "value", addresses[card.value]),
    )
    driver = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId=lambda address: address,
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(free=free[handle]),
    )
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    monkeypatch.setattr("ctypes.CDLL", lambda name: cuda)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jax.local_devices", lambda: [SimpleNamespace(local_hardware_id=n) for n in (0, 1)])
    monkeypatch.setattr(hosts, "_nvml", hosts._nvml.__wrapped__)
    assert hosts._unclaimed_bytes() == [90, 10]
