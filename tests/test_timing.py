import re
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from jaxdraft import timing
from jaxdraft.errors import UserError


@contextmanager
def job_in(folder):
    with timing.job():
        timing.keep_in(folder)
        yield


@pytest.fixture
def spend(monkeypatch):
    spent = [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    return spent.append


def test_each_second_counts_once_over_all_starts(tmp_path, spend, capsys):
    def replies():
        for reply in range(3):
            spend(10)
            yield reply

    with timing.stage("extracting"):
        spend(1000)  # Of another command.
    with job_in(tmp_path), timing.stage("preparing", announce=True):
        for _ in timing.timed("generating", replies()):
            spend(1)
    with pytest.raises(KeyboardInterrupt), job_in(tmp_path):
        spend(500)  # A child process counts for itself.
        with job_in(tmp_path / "inner"), timing.stage("preparing", announce=True):
            spend(4)
            raise KeyboardInterrupt
    assert timing.seconds_by_stage([tmp_path]) == {"preparing": 7, "generating": 30}
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d Preparing took 33.0 s.\n", capsys.readouterr().err)


def test_nothing_is_written_to_a_folder_until_it_is_the_jobs_own(tmp_path, spend):
    with timing.job(), timing.stage("compiling"):
        spend(5)
        assert not timing.seconds_by_stage([tmp_path])
        timing.keep_in(tmp_path)
        spend(2)
        assert timing.seconds_by_stage([tmp_path]) == {"compiling": 7}


def test_a_refused_command_leaves_no_record(tmp_path, spend):
    with pytest.raises(UserError), job_in(tmp_path), timing.stage("loading"):
        spend(5)
        raise UserError("a wrong flag")
    assert not list(tmp_path.iterdir())


def test_an_open_stage_is_on_disk_before_a_kill(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS_BETWEEN_LINES", 0.01)
    deadline, path = time.monotonic() + 60, tmp_path / timing.TIMES
    with job_in(tmp_path), timing.stage("training"):
        while not (path.exists() and "training" in path.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    "line",
    [
        b'{"saving": 1',
        b"\xff\0",
        b"[1]",
        b'{"saving": "1"}',
        b'{"saving": NaN}',
        b'{"saving": -1}',
        b'{"x": 1}',
    ],
)
def test_a_damaged_line_is_named_and_costs_only_itself(tmp_path, spend, capsys, line):
    (tmp_path / timing.TIMES).write_bytes(b'\xef\xbb\xbf{"training": 1}\r\n' + line)
    with job_in(tmp_path), timing.stage("training"):
        spend(2)
    assert timing.seconds_by_stage([tmp_path]) == {"training": 3}
    assert f"{tmp_path / timing.TIMES} has 1 damaged" in capsys.readouterr().err


def test_a_record_that_cannot_be_written_stops_nothing(tmp_path, capsys):
    (tmp_path / timing.TIMES).mkdir()
    with job_in(tmp_path), timing.stage("training"):
        assert not timing.seconds_by_stage([tmp_path])
    assert "cannot be read" in capsys.readouterr().err
