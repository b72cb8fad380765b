"""Runs with made-up results, for reports."""

import dataclasses
import json
import shutil

import numpy as np

from jaxdraft.decode.acceptance import Drafts, summarize
from jaxdraft.runs.folder import RUN
from jaxdraft.runs.results import FACTS, Facts, Score
from tests.support.paths import DATA

SAMPLES = 30


def drafts_of(skill, draft_tokens=3):
    """Samples differ far more than drafters do, and every drafter meets the same luck."""
    rng, prompts = np.random.default_rng(0), np.arange(SAMPLES).repeat(40)
    chance = np.linspace(0.05, 0.75, SAMPLES)[prompts, None] + skill
    hits = (rng.random((len(prompts), 8)) < chance)[:, :draft_tokens]
    return Drafts(prompts, np.full(len(prompts), 9), hits.cumprod(1).sum(1))


def scored_run(folder, skills, tokens=1000, start=None, config=None, first_key=0, draft_tokens=3, **manifest):
    """`skills` are by step, and a step trains on all the tokens."""
    shutil.copytree(DATA / "formats" / "run-2-adamw", folder)
    facts = Facts(start, 1.0, tokens // 100, tokens, tokens // 2, tokens * max(skills, default=1), 0.9)
    if config:
        manifest |= {"family": config.family, "drafter": dataclasses.asdict(config)}
    recorded = {key: value for key, value in RUN.read(folder).items() if key != "checksum"}
    RUN.write(folder, recorded | manifest | {FACTS: vars(facts)})
    metrics = folder / "metrics.jsonl"
    lines = [line for line in metrics.read_text().splitlines() if "validation_loss" not in line]
    for step, skill in skills.items():
        drafts, keys = drafts_of(skill, draft_tokens), np.arange(SAMPLES, dtype=np.uint64) + first_key
        Score.of(step, step * tokens, 2.0, drafts, draft_tokens, keys).write(folder)
        figures = summarize(drafts, draft_tokens).plain() | {"loss": 2, "teacher_agreement": 1, "exact": True}
        lines.append(json.dumps({"step": step} | {f"validation_{key}": figures[key] for key in figures}))
    metrics.write_text("".join(f"{line}\n" for line in lines))
    return folder
