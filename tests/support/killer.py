"""Runs `jaxdraft train` once whole, and then once for each seeded moment, at which it gets SIGKILL.

    python -m tests.support.killer FOLDER COUNT ARGUMENT...

A moment is one of the run's operations on its folder, and a short delay, which reaches into what TensorStore
writes from C++. Runs are forks of this process, so the imports are paid for once.
"""

import importlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from jaxdraft.cli.main import main

WRITES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")


def run(arguments, folder, moment=None, delay=0.0):
    """Returns how many operations a run that was not killed made."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code == (0 if moment is None else -signal.SIGKILL), code
        return int(os.read(reader, 20) or 0)
    operations = itertools.count()

    def watch(event, details):
        writes = event in WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(folder) in str(details[0]) and next(operations) == moment:
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            timer.start() if delay else timer.run()

    sys.addaudithook(watch)
    code = main([*arguments, "--save-path", str(folder)])
    time.sleep(2 * delay)
    os.write(writer, str(next(operations)).encode())
    os._exit(code)


if __name__ == "__main__":
    root, count, arguments = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    importlib.import_module("jaxdraft.jobs")
    importlib.import_module("jaxdraft.train.trainer")
    total, seeded = run(arguments, root / "whole"), random.Random(0)
    for number in range(count):
        moment = int((number + seeded.random()) / count * total)
        run(arguments, root / f"killed-{number}", moment, seeded.choice([0, seeded.uniform(0, 0.1)]))
