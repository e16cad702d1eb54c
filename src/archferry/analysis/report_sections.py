"""What the report says about each kind of run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from archferry.analysis import plots
from archferry.analysis.comparison import MEASURE_TITLES, Comparison
from archferry.analysis.drawings import draw_architecture
from archferry.analysis.pareto import COSTS, pareto_front
from archferry.analysis.results import run_table
from archferry.analysis.sweep import read_sweep
from archferry.core.agent import AGENT_FILE
from archferry.core.files import read_json
from archferry.core.run_folder import ARCHITECTURE_FILE, RunFolder
from archferry.data.kinds import SCORE_TITLES
from archferry.networks.genotype import OPERATIONS

_MOST_HEAT_MAP_VALUES = 12


@dataclass
class Section:
    title: str
    job: str
    settings: dict[str, Any]
    conclusions: list[str] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)


def describe_run(folder: RunFolder, title: str) -> Section:
    section = Section(title, folder.job, folder.config)
    rows = run_table(folder).to_pandas()
    if rows.empty and folder.job != "meta-train":
        section.conclusions.append("It has no results yet.")
    else:
        _DESCRIBERS[folder.job](section, folder, rows)
    if (folder.path / ARCHITECTURE_FILE).exists():
        best = read_json(folder.path / ARCHITECTURE_FILE)
        if drawing := draw_architecture(best["space"], best["arch"]):
            section.figures[best["arch"]] = drawing
    return section


def _search(section: Section, folder: RunFolder, trials: pd.DataFrame) -> None:
    minimize, failed = folder.info["minimize"], trials[trials["status"] == "failed"]
    ranked = trials.dropna(subset="reward").sort_values("reward", ascending=minimize, kind="stable")
    if len(ranked):
        best = ranked.iloc[0]
        section.conclusions.append(
            f"On {best['task']}, {best['searcher']} reached a reward of {best['reward']:.5g} with "
            f"evaluation {trials.index.get_loc(best.name) + 1} of {len(trials)}."
        )
        section.figures["Best so far"] = plots.plot_best_so_far({section.title: trials}, minimize)
        shown = [
            name for name in ("trial", "reward", "raw_reward", *COSTS, "arch") if name in trials
        ]
        section.tables["The best designs"] = ranked[shown].head(10)
        if len(front := pareto_front(trials, minimize=minimize)):
            section.figures["Reward against cost"] = plots.plot_pareto_front(trials, minimize)
            section.tables["Pareto front"] = front[shown]
    if len(failed):
        section.conclusions.append(f"{len(failed)} of {len(trials)} evaluations failed.")
        section.tables["Failed evaluations"] = failed[["trial", "arch", "error"]]
    state = (folder.load_checkpoint() or {}).get("searcher") or {}
    latents = state.get("latents", np.zeros(0))
    if len(latents) > 2 and latents.std(0).any():
        section.figures["What the encoder made of the task"] = plots.plot_latents(latents)


def _meta_train(section: Section, folder: RunFolder, trials: pd.DataFrame) -> None:
    state = "is ready" if (folder.path / AGENT_FILE).exists() else "is not finished"
    section.conclusions.append(f"The agent {state}, after {len(trials)} new evaluations.")
    if len(trials):
        rewards = trials.groupby("task", sort=False)["reward"]
        section.tables["Source tasks"] = rewards.agg(
            ["count", "min", "median", "max"]
        ).reset_index()


def _accuracies(last: pd.Series, names: dict[str, str]) -> str:
    known = {words: last[name] for name, words in names.items() if pd.notna(last.get(name))}
    return ", ".join(f"{words} {value:.1%}" for words, value in known.items())


def _train(section: Section, folder: RunFolder, epochs: pd.DataFrame) -> None:
    score, title = next(pair for pair in SCORE_TITLES.items() if f"valid_{pair[0]}" in epochs)
    splits = {f"train_{score}": "training", f"valid_{score}": "validation", f"test_{score}": "test"}
    found = _accuracies(epochs.iloc[-1], splits) or "not measured"
    section.conclusions.append(
        f"{title} after epoch {len(epochs)} of {section.settings['epochs']}: {found}."
    )
    panels = {title: list(splits)[:2], "Loss": ["train_loss", "valid_loss"]}
    section.figures["Training"] = plots.plot_epochs(epochs, panels)


def _adapt(section: Section, folder: RunFolder, epochs: pd.DataFrame) -> None:
    last = epochs.iloc[-1]
    found = _accuracies(last, {"source_valid_acc": "source", "target_valid_acc": "target"})
    section.conclusions.append(
        f"The supernet's validation accuracy after epoch {len(epochs)} of "
        f"{section.settings['epochs']}: {found or 'not measured'}."
    )
    if pd.notna(last["a_distance"]):
        section.conclusions.append(
            f"The domains' features lie {last['a_distance']:.2f} apart, where 0 is alike and 2 is "
            "fully separable."
        )
    domains = [
        f"{domain}_{split}" for domain in ("source", "target") for split in ("train", "valid")
    ]
    panels = {
        "Accuracy": [f"{name}_acc" for name in domains],
        "Loss": [f"{name}_loss" for name in domains],
        "Discriminator": ["discriminator_train_acc", "discriminator_valid_acc", "gamma"],
    }
    section.figures["Search curves"] = plots.plot_epochs(epochs, panels)
    panels = {
        f"{kind} cell": [f"{kind}_{name}" for name in OPERATIONS] for kind in ("normal", "reduce")
    }
    section.figures["Operation weights, averaged over the edges"] = plots.plot_epochs(
        epochs, panels
    )


def _compare(section: Section, folder: RunFolder, trials: pd.DataFrame) -> None:
    if folder.info.get("running"):
        section.conclusions.append(f"It is not finished: {len(trials):,} evaluations so far.")
        return
    comparison = Comparison.load(folder.path)
    section.conclusions += comparison.conclusions() or ["It has one searcher, and so no tests."]
    section.figures["Learning curves, with 95 % bands"] = plots.plot_comparison(comparison)
    for measure in comparison.measures:
        section.tables[MEASURE_TITLES[measure]] = comparison.table(measure).T.reset_index()
    section.tables["Paired tests, with Holm's correction"] = comparison.tests


def _sweep(section: Section, folder: RunFolder, rows: pd.DataFrame) -> None:
    sweep = read_sweep(folder.path)
    if best := sweep.best:
        interval = f", 95 % interval {best['low']:.4g} to {best['high']:.4g}" * (best["seeds"] > 1)
        section.conclusions.append(
            f"The best cell is {best['cell']}, with {sweep.metric} {best['mean']:.4g} over "
            f"{best['seeds']} seed(s){interval}."
        )
        others = sweep.leaderboard.iloc[1:]
        if close := ((others["high"] >= best["low"]) & (others["low"] <= best["high"])).sum():
            section.conclusions.append(
                f"The intervals of {close} other cell(s) overlap it, so its lead may be chance."
            )
        axes = [
            name
            for name in sweep.varied
            if 1 < rows[name].nunique(dropna=False) <= _MOST_HEAT_MAP_VALUES
        ]
        if len(axes) >= 2:
            first, second = ("alpha", "beta") if {"alpha", "beta"} <= set(axes) else axes[:2]
            section.figures[f"{sweep.metric} by {first} and {second}"] = plots.plot_heat_map(
                sweep, first, second
            )
    total = len(sweep.cells) * len(sweep.seeds)
    section.conclusions.append(
        f"{len(sweep.final)} of {total} runs finished, and {len(sweep.failures)} failed."
    )
    section.tables[f"Leaderboard by {sweep.metric}"] = sweep.leaderboard
    section.tables["Failed runs"] = sweep.failures


_DESCRIBERS = {
    "search": _search,
    "meta-train": _meta_train,
    "train": _train,
    "adapt": _adapt,
    "compare": _compare,
    "sweep": _sweep,
}
