"""The worker's program, and the messages that both sides exchange. It needs only the standard library.

A request names a method of `model.Target`, and gets one answer, in order. They travel over a socket of their
own, so the model may print what it likes. Standard input is a pipe from jaxdraft, which closes however
jaxdraft dies, and then the worker ends.
"""

import importlib.util
import os
import pickle
import runpy
import signal
import socket
import struct
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

DONE, FAILED, OUT_OF_MEMORY = "done", "failed", "out of memory"
_SIZE = struct.Struct("<q")


def send(channel: socket.socket, message: object) -> None:
    """Of built-in types only, since the two sides share no library. A `PickleBuffer` is not copied."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    channel.sendall(_SIZE.pack(len(buffers)))
    for part in (memoryview(head), *(buffer.raw() for buffer in buffers)):
        channel.sendall(_SIZE.pack(len(part)))
        channel.sendall(part)


def receive(channel: socket.socket) -> Any:
    def size() -> int:
        return _SIZE.unpack(_read(channel, _SIZE.size))[0]

    head, *buffers = [_read(channel, size()) for _ in range(1 + size())]
    return pickle.loads(head, buffers=buffers)


def _read(channel: socket.socket, size: int) -> bytearray:
    """In one call if it can, because each call waits for the interpreter's lock."""
    rest = memoryview(content := bytearray(size))
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return content


class _Requests:
    def __init__(self, model_file: Path) -> None:
        self._model_file = model_file

    def missing_packages(self) -> list[str]:
        return [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]

    def load(self, **arguments: Any) -> list[str]:
        self.target = runpy.run_path(str(self._model_file))["Target"](**arguments)
        return self.target.devices

    def answer(self, name: str, arguments: dict[str, Any]) -> tuple[str, Any]:
        try:
            return DONE, (getattr(self, name, None) or getattr(self.target, name))(**arguments)
        except Exception as error:
            lines = traceback.format_exception(type(error), error, error.__traceback__, limit=-1)
            cause = "".join(line for line in lines if not line.startswith("Traceback"))
            # PyTorch raises a plain RuntimeError for the host's memory, and for some of CUDA's libraries.
            signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
            is_full = type(error).__name__.endswith("MemoryError") or any(s in str(error) for s in signs)
            return OUT_OF_MEMORY if is_full else FAILED, cause


def serve(descriptor: int, model_file: Path) -> None:
    channel, requests = socket.socket(fileno=descriptor), _Requests(model_file)
    channel.set_inheritable(False)
    threading.Thread(target=_end_with_jaxdraft, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with ThreadPoolExecutor(1) as sender:  # The model computes while its last answer travels.
        while True:
            try:
                request = receive(channel)
            except (EOFError, OSError):
                _end()
            sender.submit(send, channel, requests.answer(*request))


def _end_with_jaxdraft(lifeline: int) -> None:
    os.read(lifeline, 1)
    _end()


def _end() -> None:
    """The worker leads a group, with whatever it has started."""
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:] = [path for path in sys.path if Path(path) != folder]  # Its files would pass for packages.
    serve(int(sys.argv[-1]), folder / "model.py")
