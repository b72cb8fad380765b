"""What runs the target, for replies and hidden states. A new backend is a file, and an entry here."""

from jaxdraft.backends.base import Backend, BackendSettings
from jaxdraft.backends.builtin import BuiltinBackend
from jaxdraft.backends.process import ManagedBackend
from jaxdraft.backends.transformers.backend import TransformersBackend
from jaxdraft.backends.vllm import VllmBackend

BACKENDS: tuple[type[Backend], ...] = (ManagedBackend, VllmBackend, TransformersBackend, BuiltinBackend)


def backend_for(
    settings: BackendSettings, boundaries: tuple[int, ...] = (), reply_states: bool = False
) -> Backend:
    """The first backend that the settings ask for. Nothing is started, so any job may read its properties."""
    chosen = next(backend for backend in BACKENDS if backend.is_chosen(settings))
    return chosen(settings, boundaries, reply_states)
