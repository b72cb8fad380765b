import struct

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from jaxdraft.errors import UserError
from jaxdraft.runs.logs import open_log, read_metrics


def events(path):
    """A record is its length, that length's checksum, the event, and the event's checksum."""
    content = path.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_tensorboard_gets_each_line_at_once_and_drops_the_steps_that_were_lost(tmp_path):
    with open_log(tmp_path, 4, ["tensorboard"]) as log:
        log({"step": 5, "loss": 1.5, "loss_per_step": [1.0, 0.5], "note": "text"})
        _, start, line = events(*(tmp_path / "tensorboard").iterdir())
    assert (start.step, start.session_log.status) == (5, SessionLog.START)
    scalars = {value.tag: value.simple_value for value in line.summary.value}
    assert (line.step, scalars) == (5, {"loss": 1.5, "loss_per_step/0": 1.0, "loss_per_step/1": 0.5})


@pytest.mark.parametrize("loggers", [[], ["tensorboard"]], ids=["plain", "tensorboard"])
def test_a_failed_write_stops_the_run_and_leaves_a_log_that_can_go_on(tmp_path, loggers, small_files):
    with (
        small_files(),
        pytest.raises(UserError, match=r"metrics could not be written to .*: File too large"),
        open_log(tmp_path, 0, loggers) as log,
    ):
        for step in range(1, 1000):
            log({"step": step, "loss": 1.5})
    with open_log(tmp_path, 100, loggers) as log:
        log({"step": 101, "loss": 1.0})
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, 102))
