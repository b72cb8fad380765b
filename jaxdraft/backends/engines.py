"""Tells which engine a command starts or a server runs. Any but SGLang passes for vLLM."""

from jaxdraft.backends.client import Server
from jaxdraft.backends.command import VllmCommand
from jaxdraft.backends.counters import VllmCounters
from jaxdraft.backends.engine import Command, Counters, command_words
from jaxdraft.backends.sglang import SglangCommand, SglangCounters, is_sglang


def parse_command(text: str) -> Command:
    words = tuple(command_words(text))
    return sglang if (sglang := SglangCommand(words)).model else VllmCommand(words)


def counters_of(server: Server) -> Counters:
    return SglangCounters(server) if is_sglang(server) else VllmCounters(server)
