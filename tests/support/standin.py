"""A stand-in for vLLM on 127.0.0.1, which follows its protocols and misbehaves on request.

    with StandIn(folder) as server:      # with no folder it extracts no hidden states
        server.faults = lambda prompt, tries: "500" if tries == 0 else None
        jaxdraft("extract", "--vllm-endpoint", server.endpoint, ...)

A fault is an HTTP status, or one of: slow, late, hang up, html, wrong ids, wrong file, short, nan,
never writes, die. `tries` counts the earlier requests with the same prompt.
"""

import fcntl
import itertools
import json
import math
import socket
import threading
import time
import uuid
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save

from jaxdraft.config.commands import PrepareSettings
from jaxdraft.data.codecs import BFLOAT16

_STANDARD_FIELDS = {"model", "prompt", "max_tokens", "temperature", "top_p", "seed"}


def made_up_states(token_ids, boundaries=4, hidden=40):
    """As a target's do, a token's states depend on it and on all before it, and on no later one."""
    seeds = itertools.accumulate(np.asarray(token_ids, np.int64), lambda s, t: zlib.crc32(t, s), initial=0)
    states = [np.random.default_rng(seed).normal(size=(boundaries, hidden)) for seed in seeds]
    return np.array(states)[1:].astype(BFLOAT16)


class StandIn:
    def __init__(self, folder=None, states=made_up_states, port=0):
        self.folder, self.states = folder, states
        self.models = [{"id": "served-model", "max_model_len": 4096}]
        self.faults = lambda prompt, tries: None
        self.reply = lambda prompt: [7, 8, 2]  # ended unless max_tokens cuts it
        self.decode = lambda token_ids: ""
        self.rewrite = lambda answer: answer
        self.strict = False  # knows only OpenAI's own fields, and so returns no token ids
        self.key = None
        self.context = 4096  # whatever `models` says
        self.detokenize = None  # with a function, it offers /detokenize
        self.generated = None  # with a function, /metrics counts the tokens that it has written
        self.retry_after = "0"
        self.delay = 0.05  # of the faults "slow" and "late"
        self.accepted = None  # with a drafter: what each request adds at each position, over five drafts
        self.rates = None  # in place of `accepted`: a drafter whose counters follow the replies' lengths
        self.is_sglang = False  # It has no /metrics, and gives the counts of `rates` with each answer.
        self.lag = 0  # readings of /metrics before a request is counted
        self.requests, self.tries, self.most_at_once = [], Counter(), 0
        self.counted = Counter(requests=100, drafting=100)
        self._at_once, self._uncounted, self._dead = 0, [], False
        self._guard = threading.Lock()
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.standin = self
        self.port = self._http.server_port
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.die()
        self.wait_until_idle()

    def die(self):
        self._dead = True
        self._http.shutdown()
        self._http.socket.close()

    def wait_until_idle(self):
        while self._http.busy:
            time.sleep(0.005)

    def metrics(self):
        with self._guard:
            self.counted.update(kind for left, kind in self._uncounted if not left)
            self._uncounted = [(left - 1, kind) for left, kind in self._uncounted if left]
        counters = [("request_success", 'finished_reason="stop"', 1)]
        if self.accepted:
            counters.append(("spec_decode_num_drafts", 'kind="a \\" b"', 5))
            for position, count in enumerate(self.accepted):
                counters.append(("spec_decode_num_accepted_tokens_per_pos", f'position="{position}"', count))
        lines = []
        if self.rates:
            lines.append(f"vllm:spec_decode_num_drafts_total {(drafts := self.counted['drafts'])}")
            for position, rate in enumerate(self.rates):
                name = f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}}'
                lines.append(f"{name} {round(rate * drafts)}")
        for name, label, each in counters:
            lines.append(f"# TYPE vllm:{name}_total counter")
            total = self.counted["requests" if name == "request_success" else "drafting"]
            for engine, requests in enumerate((total // 2, (total + 1) // 2)):
                lines.append(f'vllm:{name}_total{{engine="{engine}",{label}}} {each * requests:e}')
            lines.append(f'vllm:{name}_created{{engine="0",{label}}} {time.time()}')
        if self.generated:
            lines.append(f'vllm:generation_tokens_total{{engine="0"}} {self.generated()}')
        return "\n".join(lines) + "\n"

    def complete(self, body, request_id, send):
        prompt = body["prompt"]
        with self._guard:
            fault = self.faults(prompt, self.tries[tuple(prompt)])
            self.tries[tuple(prompt)] += 1
            self.requests.append(body)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(self.delay if fault == "slow" else 0)
        with self._guard:
            self._at_once -= 1
        if fault == "die":
            self.die()
        if self._dead or fault == "hang up":
            return None
        if fault == "html":
            return send(200, "<html>Bad gateway</html>")
        if fault and fault.isdigit():
            return send(int(fault), {"error": {"message": f"stand-in fault {fault}"}})
        if self.strict and (unknown := body.keys() - _STANDARD_FIELDS):
            return send(400, {"error": {"message": f"Unrecognized request argument: {min(unknown)}"}})
        if len(prompt) + body["max_tokens"] > self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return send(400, {"error": {"message": message}})
        whole = [7] * (body["max_tokens"] + 1) if body.get("ignore_eos") else self.reply(prompt)
        reply = whole[: body["max_tokens"]]
        choice = {"text": self.decode(reply), "finish_reason": "stop" if reply == whole else "length"}
        rates = self.rates or ()
        choice |= {"steps": math.ceil((len(reply) - 1) / (1 + sum(rates))), "draft_tokens": len(rates)}
        other = [*prompt[:-1], prompt[-1] + 1]
        if body.get("return_token_ids"):
            choice |= {"prompt_token_ids": other if fault == "wrong ids" else prompt, "token_ids": reply}
        answer = {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}, "kv_transfer_params": None}
        if self.is_sglang and rates and choice["steps"] and body.get("return_spec_tokens_details"):
            answer["sglext"] = {"spec_tokens_details": _sglang_details(choice["steps"], rates)}
        with self._guard:
            self.counted["drafts"] += choice["steps"]
            self._uncounted += [(self.lag, "requests")] + [(self.lag, "drafting")] * (len(reply) > 1)
        if self.folder is None:
            return send(200, self.rewrite(answer))
        seen = other if fault in ("wrong ids", "wrong file") else prompt
        if body.get("kv_transfer_params", {}).get("include_output_tokens"):
            seen = seen + reply[:-1]
        return self._hand_over(seen, request_id, fault, answer, send)

    def _hand_over(self, token_ids, request_id, fault, answer, send):
        states = np.array(self.states(token_ids))
        if fault == "nan":
            states[-1, 0, 0] = np.nan
        states = states[:-2] if fault == "short" else states
        content = save({"hidden_states": states, "token_ids": np.array(token_ids, np.int64)})
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"cmpl-{request_id}-0-{uuid.uuid4().hex[:8]}.safetensors"
        with path.with_name(f"{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            send(200, self.rewrite(answer | {"kv_transfer_params": {"hidden_states_path": str(path)}}))
            if fault == "late":  # At first the file is whole in form, and its states are zeros.
                path.write_bytes(content[: -states.nbytes] + bytes(states.nbytes))
                time.sleep(self.delay)
            if fault != "never writes":
                path.write_bytes(content)


def _sglang_details(drafts, rates):
    """Its histogram ends at the most tokens that any draft had accepted."""
    at_least = [drafts, *(round(rate * drafts) for rate in rates), 0]
    return {
        "spec_verify_ct": drafts,
        "spec_num_proposed_drafts": drafts * len(rates),
        "spec_num_correct_drafts": sum(at_least[1:]),
        "spec_correct_drafts_histogram": np.trim_zeros(-np.diff(at_least), "b").tolist(),
    }


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.busy = set()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        standin = self.server.standin
        if not self._authorized():
            return
        owner = {"owned_by": "sglang"} if standin.is_sglang else {}
        if self.path == "/v1/models" and standin.models is not None:
            self._send(200, {"data": [model | owner for model in standin.models]})
        elif self.path == "/metrics" and not standin.is_sglang:
            self._send(200, standin.metrics())
        else:
            self._send(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._authorized():
            return
        if self.path == "/detokenize" and self.server.standin.detokenize:
            self._send(200, {"prompt": self.server.standin.detokenize(body["tokens"])})
            return
        if self.path != "/v1/completions":
            self._send(404, {"detail": "Not Found"})
            return
        self.server.busy.add(self)
        try:
            self.server.standin.complete(body, self.headers["X-Request-Id"], self._send)
        finally:
            self.server.busy.discard(self)

    def _authorized(self):
        key = self.server.standin.key
        if key and self.headers["Authorization"] != f"Bearer {key}":
            self._send(401, {"error": "Unauthorized"})
            return False
        return True

    def _send(self, status, body):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if status == 429:
                self.send_header("Retry-After", self.server.standin.retry_after)
            self.end_headers()
            self.wfile.write(content)
            self.connection.shutdown(socket.SHUT_WR)
        except OSError:
            pass  # The client timed out. vLLM writes its file all the same.

    def log_message(self, *arguments):
        pass


def connect(standin, target="served-model", timeout=5.0, retries=3, concurrency=4):
    from jaxdraft.backends.client import Server  # The package loads JAX, which a served stand-in can spare.

    return Server(standin.endpoint, target, timeout, retries, concurrency)


def backend_of(standins, target, boundaries=(), timeout=5.0, retries=3, concurrency=4, **settings):
    """With no stand-ins, it is the built-in target."""
    from jaxdraft.backends import backend_for

    settings |= {"request_timeout": timeout, "max_retries": retries, "concurrency": concurrency}
    settings |= {"vllm_endpoint": [each.endpoint for each in standins] or None}
    settings |= {"target": str(target), "data_path": "unused", "save_path": "unused"}
    return backend_for(PrepareSettings(**settings), boundaries)


def replies_from(backend, prompts, tokenizer, on_refusal=lambda key, reason: None):
    return backend.generate(backend.settings, SimpleNamespace(tokenizer=tokenizer), iter(prompts), on_refusal)


def shorten_pauses(monkeypatch):
    monkeypatch.setattr("jaxdraft.backends.client._FIRST_PAUSE", 0.002)
    monkeypatch.setattr("jaxdraft.backends.connector._SECONDS_TO_APPEAR", 0.2)
    monkeypatch.setattr("jaxdraft.backends.counters._SECONDS_BETWEEN_READINGS", 0.002)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
