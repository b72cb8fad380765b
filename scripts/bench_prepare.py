"""Times the whole `jaxdraft prepare` command on made-up chats, for one installation or several.

    python scripts/bench_prepare.py [--records 20000] [JAXDRAFT ...]

Each JAXDRAFT is the path of a `jaxdraft` command. Equal checksums mean equal samples in the same order.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from jaxdraft.storage.prepared import open_prepared
from jaxdraft.text import corpus

# The exchanges of a chat, and the sentences of a reply.
CHATS = {"short": (1, 3), "long": (4, 8)}


def write_chats(path: Path, records: int, exchanges: int, sentences: int) -> None:
    pool, seeded = [record["prompt"] for record in corpus.demo_records(corpus.TRAINING)], random.Random(0)
    turns = [("user", 1), ("assistant", sentences)] * exchanges
    with path.open("w") as file:
        for _ in range(records):
            messages = [{"role": role, "content": " ".join(seeded.sample(pool, n))} for role, n in turns]
            print(json.dumps({"messages": messages}), file=file)


def measure(command: str, target: str, chats: Path, folder: Path) -> str:
    began, before = time.monotonic(), os.times()
    arguments = ["prepare", "--target", target, "--data-path", str(chats), "--save-path", str(folder)]
    subprocess.run([command, *arguments], check=True, capture_output=True)
    seconds, cpu = time.monotonic() - began, sum(os.times()[2:4]) - sum(before[2:4])
    data = open_prepared(folder)
    tokens = data.index.lengths.sum()
    return f"{seconds:.1f} s, {cpu:.1f} CPU-s, {tokens:,} tokens, checksum {data.fingerprint[:12]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=["jaxdraft"])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, shape in CHATS.items():
            write_chats(chats := Path(scratch, f"{name}.jsonl"), options.records, *shape)
            for number, command in enumerate(options.commands):
                figures = measure(command, options.target, chats, Path(scratch, f"{name}-{number}"))
                print(f"{name} chats, {command}: {figures}", flush=True)


if __name__ == "__main__":
    main()
