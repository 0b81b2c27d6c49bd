"""What each tuned part of the default learner is worth: the loss without it, to the loss with it.

`python -m benchmarks.ablation` runs on the ordinary tables, or with `--data` on the loss benchmark's.
Results are appended to `--results`, and a run skips the tables and seeds that this file holds.
"""

from __future__ import annotations

import argparse
import json
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import joblib
import numpy as np
import polars as pl

from benchmarks import ordinary
from benchmarks.protocol import SETS, Results, print_tables, read_results
from coverfit import BoundRegressor
from coverfit.graphs.formulas.quantiles import NO_ATOM
from coverfit.graphs.formulas.surroundings import Effects
from coverfit.learners import distribution, stack

MOST_ROWS = 4000
DEFAULT = "default"
FIT_LEVEL = stack._fit_level


class Part(NamedTuple):
    """`patches` switch it off. `acted` reads the result, then the arguments, of the first one's target."""

    patches: dict[str, Any]
    acted: Callable[..., Any] | None = None  # None if it acts on every table


def without_networks(sample: Any, folds: Any, task: Any, train: Any, atom: Any) -> Any:
    return FIT_LEVEL(sample, folds, task, lambda: None, atom)


PARTS = {
    "The joining network": Part({"learners.stack.JOIN": replace(stack.JOIN, effort=0.01, pace=0)}),
    "The networks": Part({"learners.stack._fit_level": without_networks}),
    "The ridge's splines": Part({"learners.stack.MOST_NUMBERS": -1}),
    "The trees' head start": Part({"learners.stack.MOST_HEAD_START": 0.0}),
    "The trees' asinh": Part({"learners.boosters.SOFTNESS": 100.0}),
    "Stopping the networks on their mean": Part(
        {"learners.distribution._Rows.error_of_mean": distribution._Rows.pinball}
    ),
    "Contrasts": Part({"learners.stack.fit_contrasts": lambda _: None}, lambda found, *_: found),
    "Random effects of IDs": Part(
        {"learners.choose.fit_effects": lambda sample, _: (Effects((), (), ()), sample)},
        lambda found, *_: found[0].effects,
    ),
    "Trends beyond the range": Part(
        {"learners.choose.fit_extension": lambda *_: None}, lambda found, *_: found
    ),
    "The atom": Part({"learners.stack._atom_of": lambda *_: NO_ATOM}, lambda atom, *_: atom != NO_ATOM),
    "Clipping wild values": Part(
        {"learners.choose.winsorised": lambda sample: sample},
        lambda new, old: new.features.numbers is not old.features.numbers or (new.labels != old.labels).any(),
    ),
    "The asinh link": Part({"fitting.label_shape.asinh_scale": lambda *_: None}, lambda scale, *_: scale),
    "Words": Part({"tables.encoding.frequent_words": lambda _: {}}, lambda words, *_: words),
}


def loss_of(split: ordinary.Split, seed: int, patches: dict[str, Any]) -> float:
    """At equal coverage. With a stated calibration size, a small table takes one fit and not five."""
    with ExitStack() as patched:
        for target, value in patches.items():
            patched.enter_context(patch(f"coverfit.{target}", value))
        model = BoundRegressor(calibration_size=0.2, random_state=seed, verbose=False)
        model.fit(split.X, split.y, censored=np.zeros(len(split.y), bool))  # one label looks cut, and is not
        return -model.score(split.X_test, split.y_test)


def losses_on(split: ordinary.Split, seed: int, titles: list[str]) -> dict[str, float]:
    """The default's, and that without each of these parts which acts on this table."""
    active = {title for title, part in PARTS.items() if part.acted is None}
    trained: dict[str, Any] = {}

    def watched(title: str, part: Part) -> tuple[str, Callable[..., Any]]:
        target = next(iter(part.patches))
        function = pkgutil.resolve_name(f"coverfit.{target}")

        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if part.acted(result, *arguments):
                active.add(title)
            return result

        return target, call

    def fit_once(sample: Any, folds: Any, task: Any, *others: Any, **named: Any) -> Any:
        """Most parts leave the first networks as they are."""
        key = joblib.hash([sample, others, named, distribution._Rows.error_of_mean.__name__])
        if key not in trained:
            trained[key] = distribution.fit_distribution(sample, folds, task, *others, **named)
        return trained[key]

    with patch.object(stack, "fit_distribution", fit_once):
        default = loss_of(split, seed, dict(watched(*each) for each in PARTS.items() if each[1].acted))
        without = {title: loss_of(split, seed, PARTS[title].patches) for title in active & set(titles)}
    return {DEFAULT: default} | without


def load(name: str, seed: int, folder: Path) -> ordinary.Split:
    if name in ordinary.LABELS:
        return ordinary.load(name, seed)
    table = pl.read_parquet(folder / f"{name}.parquet").to_pandas()
    return ordinary.split(table, table.columns[-1], seed, MOST_ROWS)


def table(results: Results, names: Sequence[str], titles: list[str]) -> Iterator[str]:
    yield "| Without | Tables | Loss ratio | Standard error | Median | Worst table | Best table |"
    yield "| --- | --- | --- | --- | --- | --- | --- |"
    for title in titles:
        logarithms: dict[str, list[float]] = {name: [] for name in names}
        for (name, seed), record in results.get(title, {}).items():
            if name in names:
                logarithms[name].append(np.log(record["loss"] / results[DEFAULT][name, seed]["loss"]))
        if not len(means := np.array([np.mean(each) for each in logarithms.values() if each])):
            continue
        error = f"{means.std(ddof=1) / np.sqrt(len(means)):.3f}" if len(means) > 1 else "-"
        mean, median, worst, best = np.exp([means.mean(), np.median(means), means.max(), means.min()])
        yield f"| {title} | {len(means)} | {mean:.3f} | {error} | {median:.3f} | {worst:.2f} | {best:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the loss benchmark's folder")
    parser.add_argument("--parts", nargs="+", default=[""], help="words from their titles")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--results", type=Path, default=Path("out/ablation.jsonl"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    done = read_results(arguments.results).get(DEFAULT, {})
    names = SETS if arguments.data else list(ordinary.LABELS)
    titles = [title for title in PARTS if any(words in title for words in arguments.parts)]
    for seed, name in product(arguments.seeds, names):
        if (name, seed) in done:
            continue
        losses = losses_on(load(name, seed, arguments.data), seed, titles)
        with arguments.results.open("a") as file:
            for title, loss in losses.items():
                print(json.dumps({"method": title, "set": name, "seed": seed, "loss": loss}), file=file)
    print_tables([table(read_results(arguments.results), names, titles)])


if __name__ == "__main__":
    main()
