"""The study's data, and its runs. A run whose result is on record is not run again."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import jaxdraft
from jaxdraft import console, files
from jaxdraft.storage import vocabulary
from jaxdraft.storage.store import Store
from jaxdraft.text import corpus

Settings = dict[str, Any]
# A run's data and settings, its budget, and its loss and acceptance length on the validation prompts.
Result = dict[str, Any]

_CONSTANTS = ("l", "mu", "rho", "sigma2")


@dataclass
class Runs:
    config: dict[str, Any]
    home: Path  # the config's folder
    folder: Path  # for the results
    work: Path

    @cached_property
    def results(self) -> dict[str, Result]:
        path = self.folder / "results.json"
        return files.read_json(path) if path.exists() else {}

    def run(self, name: str, settings: Settings, data: str = "pilot") -> Result:
        """`name` labels a new run. An earlier one with the same settings serves under any name."""
        settings = self.config["base"] | settings
        for result in self.results.values():
            if (result["data"], result["settings"]) == (data, settings):
                return result
        if name in self.results:
            raise SystemExit(f"results.json has {name} with other settings. Remove its line to run it again.")
        console.note(f"\n== {name}")
        self.results[name] = {"data": data, "settings": settings} | self._measure(name, settings, data)
        lines = (f"{json.dumps(key)}: {json.dumps(result)}" for key, result in self.results.items())
        files.write_text(self.folder / "results.json", "{\n" + ",\n".join(lines) + "\n}\n")
        shutil.rmtree(self.work / "runs" / name)
        return self.results[name]

    def tune(self, name: str, settings: Settings, key: str) -> Result:
        """Doubles or halves one setting for as long as the loss falls."""

        def at(value: float) -> Result:
            return self.run(f"{name}/{key}={value:g}", settings | {key: value})

        best = at(settings[key])
        for factor in (2, 1 / 2):
            while (tried := at(best["settings"][key] * factor))["loss"] < best["loss"]:
                best = tried
        return best

    def _measure(self, name: str, settings: Settings, data: str) -> Result:
        from jaxdraft.runs.logs import read_metrics

        target, run = self.config["target"], self.work / "runs" / name
        features, validation, d2t = self.features(data), self.features("validation"), self._d2t_path
        settings = {"epochs": 1, "ttt_keep": 1, "num_draft_tokens": 3} | settings
        jaxdraft.train_drafter(target=target, data_path=features, save_path=run, d2t_path=d2t, **settings)
        records = read_metrics(run)
        figures = jaxdraft.evaluate_drafter(
            target=target,
            drafter=run,
            data_path=validation,
            total_seq_len=1024,
            loss_fn="kl_div",
            num_draft_tokens=settings["num_draft_tokens"],
        )
        budget = files.read_json(run / "budget.json")
        result = {key: budget[key] for key in ("tokens", "tokens_per_step", "lr")}
        result |= {"steps": records[-1]["step"]}
        result |= {key: round(figures[key], 4) for key in ("loss", "acceptance_length")}
        if estimates := [record for record in records if "estimate_l" in record]:
            result |= {key: _typical(estimates, key) for key in _CONSTANTS}
        return result

    def features(self, name: str) -> Path:
        """The target's greedy replies to one of the three sets of prompts, which share none."""
        data = self.config["data"]
        source: Settings = {"data_path": corpus.TRAINING, "max_samples": data["large_samples"]}
        if name == "validation":
            source = {"data_path": self.home / data["validation"]}
        elif name == "pilot":
            source = {"data_path": self.work / "data" / "pilot.jsonl"}
            records = corpus.demo_records(corpus.TRAINING)[data["large_samples"] :][: data["pilot_samples"]]
            if not source["data_path"].exists():
                files.write_text(source["data_path"], "".join(json.dumps(each) + "\n" for each in records))
        return jaxdraft.run_pipeline(
            target=self.config["target"],
            save_path=self.work / "data" / name,
            stop_after="extract",
            **source,
            **data["generation"],
        )

    @cached_property
    def _d2t_path(self) -> Path:
        """One draft vocabulary for all runs, or their losses could not be compared."""
        from jaxdraft.models.target import read_target_config

        store, path = Store(self.features("large")), self.work / "data" / "d2t.npy"
        size, samples = read_target_config(self.config["target"]).vocab_size, range(len(store.index.lengths))
        draft_ids = vocabulary.count_draft_ids(store, samples, size, self.config["data"]["draft_vocab_size"])
        np.save(path, vocabulary.maps_of(draft_ids, size)[0])
        return path


def _typical(estimates: list[dict[str, Any]], constant: str) -> float:
    """The median; for mu the last, which is a regression over all of them."""
    values = [each[f"estimate_{constant}"] for each in estimates if each.get(f"estimate_{constant}")]
    return float(f"{values[-1] if constant == 'mu' else np.median(values):.4g}")
