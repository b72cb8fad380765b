import pytest

from jaxdraft.devices.hosts import local_device_ids
from jaxdraft.errors import UserError

EIGHT = "0,1,2,3,4,5,6,7"


def under_slurm(monkeypatch, cards, tasks, task=0, **more):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    for name, value in ({"STEP_TASKS_PER_NODE": tasks, "LOCALID": task} | more).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    return local_device_ids()


@pytest.mark.parametrize(
    ("cards", "tasks", "more", "wanted"),
    [
        (EIGHT, "1(x2)", {}, list(range(8))),
        (EIGHT, "8(x2)", {"task": 5}, [5]),
        (EIGHT, "8(x2),2", {"task": 1, "NODEID": 2}, [4, 5, 6, 7]),
        ("5", "8", {"task": 5}, [0]),
        ("GPU-a,GPU-b", "2", {"task": 1, "GPUS_PER_TASK": 2}, [0, 1]),
        ("0,1", "2", {"task": 1, "TRES_PER_TASK": "cpu=4,gres/gpu=2"}, [0, 1]),
        ("0,1", "2", {"task": 1, "GPUS_PER_TASK": 1, "GPU_BIND": "none"}, [1]),
        ("", "2", {}, None),
    ],
)
def test_a_task_drives_its_share_of_the_cards(monkeypatch, cards, tasks, more, wanted):
    assert under_slurm(monkeypatch, cards, tasks, **more) == wanted


@pytest.mark.parametrize(("cards", "more"), [(EIGHT, {}), ("0", {"GPUS_ON_NODE": 1})])
def test_cards_that_do_not_divide_are_refused_unless_the_user_names_them(monkeypatch, cards, more):
    with pytest.raises(UserError, match="3 Slurm tasks"):
        under_slurm(monkeypatch, cards, "3", **more)
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "0")
    assert local_device_ids() is None
