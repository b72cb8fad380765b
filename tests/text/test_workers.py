import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from jaxdraft.config.commands import PrepareSettings
from jaxdraft.text import prepare, workers
from jaxdraft.text.workers import Workers
from tests.support.chats import dialogue, write_lines
from tests.support.tiny import write_tokenizer

# It has no `__main__` guard. Each batch is the text of a program that gives its process's id.
SCRIPT = """
import itertools, os, signal
from jaxdraft.text.workers import Workers
signal.signal(signal.SIGINT, signal.default_int_handler)
with Workers(1) as workers:
    for pid in workers.map(eval, itertools.repeat("__import__('os').getpid()")):
        if pid != os.getpid():
            print(pid, flush=True)
            input()
"""


def children():
    return set(psutil.Process().children())


def test_results_keep_their_order_and_few_batches_are_held_though_a_worker_dies():
    before, read, killed = children(), [], None
    programs = (read.append(n) or f"{n}, __import__('os').getpid()" for n in range(10**9))
    with Workers(2) as pool:
        for expected, (number, pid) in enumerate(pool.map(eval, programs)):
            assert number == expected and len(read) <= number + 12
            if not killed and pid != os.getpid():
                os.kill(pid, signal.SIGKILL)
                killed = number
            if killed and number > killed + 100:
                break
    assert children() == before


def test_a_short_input_starts_no_process_and_an_error_is_the_callers_own():
    before = children()
    with Workers(2) as pool:
        assert list(pool.map(abs, range(8))) == list(range(8)) and children() == before
        with pytest.raises(ZeroDivisionError):
            list(pool.map(partial(divmod, 1), range(99, -1, -1)))
    assert children() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_caller(tmp_path, number):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], **pipes) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.send_signal(number)
        assert caller.wait() == -number
    with suppress(psutil.NoSuchProcess):
        for _ in range(6000):
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.01)
        pytest.fail("the worker goes on")


def test_workers_make_the_same_folder_and_their_warnings_are_heard(tmp_path, monkeypatch, capsys):
    write_tokenizer(tmp_path / "target")
    records = [dialogue(f"Q{n}", "A", "Q", f"A{n}") for n in range(40)]
    records[20:20] = [
        dialogue("Q", {"content": "A", "reasoning": "For a reason"}),
        {"turns": ["Q1", "Q2"]},
        {"input_ids": [5, 6], "loss_mask": [0, 1]},
        {"prompt": "Q", "response": "A", "hint": "Look it up"},
        {},
    ]
    path = write_lines(tmp_path / "in.jsonl", records)

    def write_replies(chat, prompts, on_refusal):
        return (SimpleNamespace(key=key, token_ids=[7, 2], finished=True, states=None) for key, _ in prompts)

    def prepared(count):
        monkeypatch.setattr(prepare, "spare_cores", lambda: count)
        out = tmp_path / f"out-{count}"
        settings = PrepareSettings(target=tmp_path / "target", data_path=path, save_path=out)
        assert prepare.prepare_data(settings, write_replies)["replies_written"] == 2
        return {file.name: file.read_bytes() for file in out.iterdir()}, capsys.readouterr().err

    monkeypatch.setattr(prepare, "_RECORDS", 2)
    monkeypatch.setattr(workers, "_first_result", lambda jobs: jobs.popleft().future.result())  # All by them.
    alone = prepared(0)
    assert prepared(1) == alone and "reasoning of replies is left out" in alone[1] and "`hint`" in alone[1]
