import errno
import os
import threading
import time

import pytest

from jaxdraft.data.codecs import Quantized
from jaxdraft.errors import UserError
from jaxdraft.storage import writer
from jaxdraft.storage.writer import StoreWriter
from tests.support.features_kit import assert_holds, make_examples, make_info, opened, read_all, stored

PATIENCE = 120  # seconds after which an event that must come is taken to be missing
EXAMPLES = make_examples([10] * 12, supervised=1)
SAMPLE_BYTES = 10 * 4 * 8 * 4


@pytest.fixture(autouse=True)
def shard_a_sample(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Held:
    """Holds a function up in other threads, until the caller is about to wait for one."""

    def __init__(self, monkeypatch, owner, name, on_wait=lambda: None):
        self.free, function, result = threading.Event(), getattr(owner, name), writer.Future.result

        def held(*arguments):
            assert threading.current_thread() is not threading.main_thread() and self.free.wait(PATIENCE)
            return function(*arguments)

        def waiting(future):
            mine = threading.current_thread() is threading.main_thread()
            if mine and not future.done() and not self.free.is_set():
                self.free.set()
                on_wait()
            return result(future)

        monkeypatch.setattr(owner, name, held)
        monkeypatch.setattr(writer.Future, "result", waiting)


def added_without_waiting(folder, held):
    with StoreWriter(folder, make_info(), "int4") as store:
        waits = [store.add(example) or held.free.is_set() for example in EXAMPLES]
        store.finish(EXAMPLES)
    return waits.index(True)


def test_the_caller_goes_on_until_two_shards_wait_for_the_disk(tmp_path, monkeypatch):
    assert added_without_waiting(tmp_path, Held(monkeypatch, writer, "write_shard")) == 2


def test_the_caller_goes_on_until_too_many_bytes_wait_to_be_encoded(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 10**6)
    monkeypatch.setattr(writer, "WAITING_BYTES", 4 * SAMPLE_BYTES)
    held = Held(monkeypatch, Quantized, "encode")
    assert added_without_waiting(tmp_path, held) == 4


def test_chunks_give_the_states_that_whole_samples_do(tmp_path, monkeypatch):
    whole = read_all(stored(tmp_path / "whole", EXAMPLES, "int4"))
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 300)
    assert_holds(stored(tmp_path / "chunks", EXAMPLES, "int4"), whole)


def test_an_interrupt_while_the_caller_waits_loses_nothing(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    given = []
    Held(monkeypatch, writer, "write_shard", interrupt)
    with pytest.raises(KeyboardInterrupt), StoreWriter(tmp_path, make_info(), "float32") as store:
        for example in EXAMPLES:
            given.append(example)
            store.add(example)
    with StoreWriter(tmp_path, make_info(), "float32") as store:
        store.finish(EXAMPLES)
    assert len(given) == 3
    assert_holds(opened(tmp_path), given)


def test_a_full_disk_stops_the_caller_soon_and_the_store_is_not_finished(tmp_path, monkeypatch):
    def full_once(path, *rest, write=writer.write_shard):
        if path.name == "shard-000001.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *rest)

    threads = threading.active_count()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_shard", full_once)
        with (
            pytest.raises(UserError, match="No space left"),
            StoreWriter(tmp_path, make_info(), "float32") as store,
        ):
            with pytest.raises(UserError, match="No space left"):
                for example in EXAMPLES[:4]:
                    store.add(example)
            store.finish(EXAMPLES)
    assert threading.active_count() <= threads
    with pytest.raises(UserError, match="unfinished"):
        opened(tmp_path)
    assert_holds(stored(tmp_path, EXAMPLES), EXAMPLES)


@pytest.mark.parametrize(
    ("owner", "name", "seconds", "cause"),
    [
        (writer, "write_shard", 9, "the disk"),
        (Quantized, "encode", 9, "encoding"),
        (writer, "write_shard", 1, ""),
    ],
)
def test_the_log_says_once_when_the_writer_is_the_limit(
    tmp_path, monkeypatch, capsys, owner, name, seconds, cause
):
    """The clock moves only while the caller waits."""
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    if owner is Quantized:
        monkeypatch.setattr(writer, "WAITING_BYTES", 1)
    added_without_waiting(tmp_path, Held(monkeypatch, owner, name, lambda: clock.insert(0, seconds)))
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("The host is the limit") == bool(cause) and cause in said


def test_the_writer_counts_the_bytes_that_are_on_their_way(tmp_path):
    examples = make_examples([200, 300], hidden=96)
    stored(tmp_path, examples[:1], "int4")
    with StoreWriter(tmp_path, make_info(96), "int4") as store:
        store.add(examples[1])
        counted = store.stored_bytes
    assert counted == pytest.approx(sum(p.stat().st_size for p in tmp_path.glob("shard-*")), rel=0.02)
