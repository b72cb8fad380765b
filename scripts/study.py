"""Runs the study of docs/results.md, or the parts named, and draws its plots. Run it again to continue."""

import argparse
import os
import statistics
from pathlib import Path

import yaml
from study_plots import draw
from study_runs import Result, Runs, Settings

import jaxdraft

ROOT = Path(__file__).parent.parent
Part = dict[str, Result]


def optimizers(runs: Runs) -> Part:
    tuned = {}
    for name, start in runs.config["optimizers"].items():
        settings = {"optimizer": name} | start
        for key in start:
            tuned[name] = runs.tune(name, settings, key)
            settings = tuned[name]["settings"]
    return tuned


def choices(runs: Runs) -> Part:
    base = optimizers(runs)["muon"]
    changes = runs.config["choices"].items()
    return {"base": base} | {name: runs.run(f"choice/{name}", base["settings"] | c) for name, c in changes}


def batches(runs: Runs) -> Part:
    base = optimizers(runs)["scion"]
    found = {"base": base}
    for batch in runs.config["batches"]:
        name, settings = "{rows_per_step}x{total_seq_len}".format(**batch), base["settings"] | batch
        lr = base["lr"] * batch["rows_per_step"] * batch["total_seq_len"] / base["settings"]["total_seq_len"]
        found[name] = runs.run(f"batch/{name}", settings | {"lr": _rounded(lr)})
    return found


def seeds(runs: Runs) -> Part:
    base = _pilot(runs)
    settings = base["settings"] | _estimating(runs, base)
    return {"base": base} | {
        f"{n}": runs.run(f"seed/{n}", settings | {"seed": n}) for n in runs.config["seeds"]
    }


def transfer(runs: Runs) -> Part:
    return _transfer(runs, "transfer", _pilot(runs), {})


def narrow(runs: Runs) -> Part:
    """The pilot is tuned again with a narrow head. The rule gets the full head's constants over its own."""
    base = _pilot(runs)
    pilot = runs.tune("narrow", base["settings"] | runs.config["narrow_head"] | _estimating(runs, base), "lr")
    full = [result for result in seeds(runs).values() if "l" in result]
    ratios = {f"{c}_ratio": statistics.mean(r[c] for r in full) / pilot[c] for c in ("l", "mu", "rho")}
    return _transfer(runs, "narrow", base | {"settings": base["settings"] | {"lr": pilot["lr"]}}, ratios)


def shortcuts(runs: Runs) -> Part:
    """Each change that trades exactness for speed, beside the exact step on the same tokens."""
    base, listed = optimizers(runs)["muon"]["settings"], runs.config["shortcuts"]
    return {
        f"{name}, seed {seed}": runs.run(f"shortcut/{name}/{seed}", base | change | {"seed": seed})
        for name, change in listed.items()
        for seed in runs.config["seeds"]
    }


def _pilot(runs: Runs) -> Result:
    return min(batches(runs).values(), key=lambda result: result["loss"])


def _estimating(runs: Runs, base: Result) -> Settings:
    return {"estimate_steps": base["steps"] // (runs.config["estimates_a_run"] + 1) + 1}


def _transfer(runs: Runs, name: str, base: Result, ratios: Settings) -> Part:
    settings = base["settings"]
    unchanged = runs.run(f"{name}/unchanged", settings, "large")
    rule = jaxdraft.scale_batch(
        base_tokens=base["tokens"],
        base_tokens_per_step=base["tokens_per_step"],
        base_lr=settings["lr"],
        tokens=unchanged["tokens"],
        multiple_of=base["tokens_per_step"],
        **ratios,
    )
    # A step takes whole rows, so the batch is a whole multiple of the pilot's.
    rows = settings.get("rows_per_step", 1) * rule["tokens_per_step"] // base["tokens_per_step"]
    lr = _rounded(rule["lr"])
    stage = f"{base['tokens']}:rows_per_step={rows},lr={lr}"
    return {
        "unchanged": unchanged,
        "rule": runs.run(f"{name}/rule", settings | {"rows_per_step": rows, "lr": lr}, "large"),
        "two stages": runs.run(f"{name}/two stages", settings | {"stages": [stage]}, "large"),
    }


def _rounded(lr: float) -> float:
    return float(f"{lr:.3g}")


PARTS = {part.__name__: part for part in (optimizers, choices, batches, seeds, transfer, narrow, shortcuts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(PARTS)}. Default: all, and the plots.")
    parser.add_argument("--config", type=Path, default=ROOT / "study" / "study.yaml")
    parser.add_argument(
        "--results", type=Path, help="The folder for results and plots. Default: the config's."
    )
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "study", help="For features and runs.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(arguments.work / "programs"))
    config, home = yaml.safe_load(arguments.config.read_text()), arguments.config.parent
    runs = Runs(config, home, arguments.results or home, arguments.work)
    parts = {name: PARTS[name](runs) for name in arguments.parts or PARTS}
    for part, results in parts.items():
        for name, result in results.items():
            print(f"{part}, {name}: loss {result['loss']:.3f}, acceptance {result['acceptance_length']:.3f}")
    if not arguments.parts:
        draw(runs.results, parts, runs.folder)


if __name__ == "__main__":
    main()
