"""Trains the recipes and families of docs/results.md on the same replies, and prints their table.

Run it again to continue. Choose settings on the default prompts, and give MT-Bench only for the last figures.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import yaml

import jaxdraft
from jaxdraft.runs.results import Score, read_scores

STUDY = Path(__file__).parent.parent / "study"
Settings = dict[str, Any]


def features(config: Settings, prompts: str, folder: Path, samples: int | None = None) -> Path:
    common = {"target": config["target"]}
    prepared = jaxdraft.prepare_data(
        data_path=prompts, save_path=f"{folder}-prepared", max_samples=samples, **common, **config["replies"]
    )
    return jaxdraft.extract_features(data_path=prepared, save_path=folder, **common, **config["store"])


def last_score(settings: Settings, folder: Path) -> Score:
    """No other step is validated, so the prompts decide nothing."""
    # Engines serve DFlash2 only with the whole vocabulary, which would take ten times as long here.
    with mock.patch("jaxdraft.drafters.families._require_served"):
        jaxdraft.train_drafter(save_path=folder, checkpoint_steps=10**6, **settings)
    (score,) = read_scores(folder).values()
    return score


def pooled(scores: list[Score]) -> Score:
    """A prompt's drafts under all seeds count together, so an interval is over prompts."""
    return dataclasses.replace(scores[0], counts=np.sum([score.counts for score in scores], axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="Default: all. The first is the baseline.")
    parser.add_argument("--config", type=Path, default=STUDY / "recipes.yaml")
    parser.add_argument("--prompts", type=Path, default=STUDY / "validation.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--work", type=Path, default=STUDY.parent / "runs" / "recipes")
    arguments = parser.parse_args()
    config, work = yaml.safe_load(arguments.config.read_text()), arguments.work
    if unknown := set(arguments.recipes) - config["recipes"].keys():
        parser.error(f"{arguments.config} has no recipe {unknown.pop()}")

    judged = work / arguments.prompts.stem
    base = config["base"] | {
        "target": config["target"],
        "data_path": features(config, "demo-prompts", work / "train", config["samples"]),
        "val_data_path": features(config, str(arguments.prompts), judged),
    }
    scores = {
        name: [
            last_score(base | config["recipes"][name] | {"seed": seed}, Path(f"{judged}-runs/{name}-{seed}"))
            for seed in arguments.seeds
        ]
        for name in arguments.recipes or config["recipes"]
    }
    baseline = pooled(next(iter(scores.values())))
    for name, by_seed in scores.items():
        each, whole = ", ".join(f"{score.acceptance_length:.3f}" for score in by_seed), pooled(by_seed)
        difference = whole.against(baseline)
        assert difference, "all runs have the same prompts"
        print(f"| {name} | {each} | {whole.acceptance_length:.3f} | {difference.text()} |")


if __name__ == "__main__":
    main()
