"""The stand-in for vLLM as a command, for `--server-command`.

    served = Served(tmp_path)
    jaxdraft("run", "--server-command", served.command("--hidden", 32), "--vllm-endpoint", served.endpoint)
    assert served.starts() == 4 and not served.alive()

Like vLLM it has a worker process, echoes its arguments, and extracts only if it gets the flags for that. Its
states are made up, or with `--target FOLDER` the built-in target's. With a drafter, it soon dies if its
folder has a file named `doomed`.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path(__file__).parents[2]


class Served:
    def __init__(self, folder):
        self.folder = folder / "served"
        self.folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def command(self, *options):
        words = [f"PYTHONPATH={_ROOT}", sys.executable, "-P", __file__, self.folder, self.port, *options]
        return shlex.join(map(str, words))

    def starts(self):
        return len(list(self.folder.glob("start-*.json")))

    def arguments(self):
        """Those of each start, in order."""
        return [json.loads(line) for line in (self.folder / "arguments").read_text().splitlines()]

    def requests(self):
        return [json.loads(line) for line in (self.folder / "requests").read_text().splitlines()]

    def files(self):
        """What is left of the states of every start."""
        configs = filter(None, (each["kv_transfer_config"] for each in self.arguments()))
        folders = [Path(each["kv_connector_extra_config"]["shared_storage_path"]) for each in configs]
        return [path for folder in folders for path in folder.glob("*")]

    def alive(self):
        """The processes of every start that still run."""
        found = []
        for path in self.folder.glob("start-*.json"):
            for pid, created in json.loads(path.read_text()):
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(pid)
                    if abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found


def _arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument("--target")
    parser.add_argument("--hidden", type=int, default=40)
    parser.add_argument("--fault", choices=["crash", "hang", "ignore-sigterm"])
    parser.add_argument("--die-after", type=int, help="requests")
    parser.add_argument("--stall-after", type=int, help="requests; then it leaves a file, and never answers")
    parser.add_argument("--rates", type=float, nargs="+", help="of any drafter that it is given")
    parser.add_argument("--old", action="store_true", help="like vLLM before 0.36")
    for flag in ("--host", "--max-model-len", "--api-key"):
        parser.add_argument(flag)
    for flag in ("algorithm", "draft-model-path", "eagle-topk", "num-steps", "num-draft-tokens"):
        parser.add_argument(f"--speculative-{flag}")
    parser.add_argument("--model-path", help="makes it SGLang")
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--kv-transfer-config", type=json.loads)
    return parser.parse_args()


def _real_states(target, boundaries):
    import numpy as np

    from jaxdraft.backends.builtin import compute_examples
    from jaxdraft.data.dataset import Sample
    from jaxdraft.models.target import load_target

    model = load_target(target, np.dtype(np.float32))

    def states(token_ids):
        sample = Sample(np.array(token_ids, np.int32), np.ones(len(token_ids), bool))
        (example,) = compute_examples(model, [sample], tuple(boundaries[:-1]))
        return np.concatenate([example.aux_states, example.last_state[:, None]], axis=1)

    return states


def _serve(arguments):
    from tests.support.standin import StandIn, made_up_states

    standin = StandIn(port=arguments.port)
    standin.models = None
    if arguments.speculative_config and arguments.kv_transfer_config:
        taps = arguments.speculative_config["draft_model_config"]["hf_config"]
        boundaries = taps["eagle_aux_hidden_state_layer_ids"]
        standin.folder = Path(
            arguments.kv_transfer_config["kv_connector_extra_config"]["shared_storage_path"]
        )
        standin.states = lambda token_ids: made_up_states(token_ids, len(boundaries), arguments.hidden)
        if arguments.target:
            standin.states = _real_states(arguments.target, boundaries)
    if arguments.model_path:
        standin.is_sglang, standin.models = True, [{"id": arguments.model_path, "root": arguments.model_path}]
    if arguments.rates:
        tokens = (arguments.speculative_config or {}).get("num_speculative_tokens", 0)
        tokens = tokens or int(arguments.speculative_num_draft_tokens or 1) - 1
        standin.rates, standin.reply = arguments.rates[:tokens], lambda prompt: [7] * 200 + [2]

    def die_when_due(prompt, tries):
        doomed = standin.rates and len(standin.requests) > 23 and (arguments.folder / "doomed").exists()
        if doomed or len(standin.requests) == arguments.die_after:
            print("RuntimeError: the stand-in's engine died", flush=True)
            os._exit(3)

    def stall_when_due(answer):
        if arguments.stall_after is not None and len(standin.requests) > arguments.stall_after:
            (arguments.folder / "stalled").touch()
            time.sleep(600)
        return answer

    complete = standin.complete

    def record_and_complete(body, *others):
        with (arguments.folder / "requests").open("a") as file:
            file.write(json.dumps(body) + "\n")
        complete(body, *others)

    standin.faults, standin.rewrite, standin.complete = die_when_due, stall_when_due, record_and_complete
    with standin:
        time.sleep(600)


def _main():
    arguments = _arguments()
    if arguments.fault == "ignore-sigterm":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    processes = [(pid, psutil.Process(pid).create_time()) for pid in (os.getpid(), worker.pid)]
    (partial := arguments.folder / "partial").write_text(json.dumps(processes))
    partial.rename(arguments.folder / f"start-{os.getpid()}.json")
    with (arguments.folder / "arguments").open("a") as file:
        print(json.dumps(vars(arguments), default=str), file=file)
    print("non-default args:", vars(arguments), *sys.argv, os.environ.get("HF_TOKEN"))
    if arguments.old and "prefill_skip_draft_verification" in (arguments.speculative_config or {}):
        sys.exit("prefill_skip_draft_verification\n  Unexpected keyword argument")
    print("\x1b[1;36mLoading the weights\x1b[0m", flush=True)
    if arguments.fault == "crash":
        print("WARNING A low ulimit can cause `OSError: Too many open files`.")
        print("MemoryError: the cards are full", *(f"frame {n}" for n in range(100)), sep="\n")
        sys.exit(1)
    if arguments.fault == "hang":
        time.sleep(600)
    _serve(arguments)


if __name__ == "__main__":
    _main()
