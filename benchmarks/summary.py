"""Print the loss benchmark's tables as Markdown, and draw its chart: `python -m benchmarks.summary`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.protocol import COVER, LOSSES, RESULTS, Results, read_results

Runs = dict[tuple[str, int], float]  # by set and seed

LIGHTGBM = ("lightgbm-squared", "lightgbm-absolute", "lightgbm-quantile")
BASELINES = (*LIGHTGBM, "mlp")
TITLES = {
    "auto-{loss}": "coverfit, default",
    "network-{loss}": 'coverfit, `learner="network"`',
    "trees-{loss}": 'coverfit, `learner="trees"`',
    "catboost": "CatBoost, then shift",
    "lightgbm-squared": "LightGBM squared, then shift",
    "lightgbm-absolute": "LightGBM absolute, then shift",
    "lightgbm-quantile": "LightGBM quantile, then shift",
    "mlp": "MLP, then shift",
}
PEERS = {
    "catboost": "CatBoost",
    "realmlp": "RealMLP",
    "bagged-lightgbm": "Bagged LightGBM",
    "mean": "The mean of those three",
}
FEWEST_GROUP_ROWS = 30
MARKER = "<!-- tables -->"  # a page has two, and the tables go between them


class Summary:
    """Ratios pair the runs of the same set and seed. A figure that lacks its runs prints as a dash."""

    def __init__(self, results: Results) -> None:
        self.results = results

    def runs(self, method: str, key: str) -> Runs:
        return {run: record[key] for run, record in self.results.get(method, {}).items()}

    def joined(self, methods: Iterable[str], key: str, join: Callable[[list], float]) -> Runs:
        columns = [self.runs(method, key) for method in methods]
        shared = [run for run in columns[0] if all(run in column for column in columns)]
        return {run: join([column[run] for column in columns]) for run in shared}

    def best(self, methods: tuple[str, ...], loss: str) -> Runs:
        """The test loss of the method that did best on its stopping rows."""
        chosen = self.joined(methods, "stopping", lambda rows: np.argmin([row[loss] for row in rows]))
        return {run: self.results[methods[int(index)]][run][loss] for run, index in chosen.items()}

    def to_best(self, method: str, loss: str) -> Runs:
        return ratios(self.runs(method.format(loss=loss), loss), self.best(BASELINES, loss))

    def methods(self) -> Iterator[list[str]]:
        yield ["Method", "Squared", "Padding", "Coverage", "Fit time, s"]
        for method, title in TITLES.items():
            if (name := method.format(loss="squared")) not in self.results:
                continue
            losses = [number(geometric(self.to_best(method, loss))) for loss in LOSSES]
            yield [
                title,
                *losses,
                share(self.runs(name, "coverage")),
                number(mean(self.runs(name, "seconds")), 1),
            ]

    def peers(self) -> Iterator[list[str]]:
        yield ["The default, as a ratio to", "Squared", "Worst set", "Padding", "Worst set"]
        pairs = {"CatBoost, on the whole sets": ("auto", self.results.get("catboost", {}))}
        for peer, title in PEERS.items():
            pairs[f"{title}, on 6,000 rows"] = "cut", self.runs("peers", peer)
        for title, (ours, records) in pairs.items():
            cells = []
            for loss in LOSSES:
                theirs = {run: record[loss] for run, record in records.items()}
                cells += mean_and_worst(ratios(self.runs(f"{ours}-{loss}", loss), theirs))
            if records:
                yield [title, *cells]

    def monotone(self) -> Iterator[list[str]]:
        yield ["Set", "Padding to the free default", "To monotone LightGBM"]
        ordered = self.runs("monotone", "padding")
        columns = [
            ratios(ordered, self.runs(each, "padding")) for each in ("auto-padding", "lightgbm-monotone")
        ]
        for name in sorted({name for name, _ in ordered}):
            yield [f"`{name}`", *(number(geometric(of_set(runs, name))) for runs in columns)]
        if ordered:
            yield ["Geometric mean", *(number(geometric(runs)) for runs in columns)]

    def sets(self) -> Iterator[list[str]]:
        yield [
            "Set",
            "Squared",
            "Padding",
            "Width to MAPIE's quantiles",
            "Coverage",
            "Fit time, s",
            "Baselines' time, s",
        ]
        widths = ratios(self.runs("auto-interval", "width"), self.runs("mapie-quantiles", "width"))
        losses = [*(self.to_best("auto-{loss}", loss) for loss in LOSSES), widths]
        times = [self.runs("auto-squared", "seconds"), self.joined(BASELINES, "seconds", sum)]
        for name in sorted({name for name, _ in times[0]}):
            yield [
                f"`{name}`",
                *(number(geometric(of_set(runs, name))) for runs in losses),
                share(of_set(self.runs("auto-squared", "coverage"), name)),
                *(number(mean(of_set(runs, name)), 1) for runs in times),
            ]

    def comparisons(self) -> Iterator[list[str]]:
        yield ["Ratio", "Geometric mean", "Worst set"]
        runs, mapie = self.runs, ("mapie-quantiles", "mapie-split")
        pairs = {}
        for loss in LOSSES:
            ours, trees = runs(f"auto-{loss}", loss), runs(f"trees-{loss}", loss)
            pairs[f"Default to the best baseline, {loss}"] = ours, self.best(BASELINES, loss)
            pairs[f"Default to LightGBM quantile, {loss}"] = ours, runs("lightgbm-quantile", loss)
            pairs[f"Trees to the best LightGBM baseline, {loss}"] = trees, self.best(LIGHTGBM, loss)
        widths, seconds = runs("auto-interval", "width"), runs("auto-squared", "seconds")
        pairs |= {
            "Interval width to MAPIE's quantiles": (widths, runs("mapie-quantiles", "width")),
            "Interval width to the better MAPIE method": (widths, self.joined(mapie, "width", min)),
            "Building on a frozen LightGBM to shifting it, squared": (
                runs("frozen", "squared"),
                runs("lightgbm-squared", "squared"),
            ),
            "Time: default to the four baselines": (seconds, self.joined(BASELINES, "seconds", sum)),
            "Time: trees to LightGBM quantile": (
                runs("trees-squared", "seconds"),
                runs("lightgbm-quantile", "seconds"),
            ),
            "Time: five shares to one": (runs("five-shares", "seconds"), seconds),
        }
        for title, pair in pairs.items():
            if both := ratios(*pair):
                yield [title, *mean_and_worst(both)]

    def coverages(self) -> Iterator[list[str]]:
        yield ["Promise", "Mean coverage", "Lowest run", "Highest run"]
        promises = {
            "90%, squared": self.runs("auto-squared", "coverage"),
            "90%, padding": self.runs("auto-padding", "coverage"),
            "90%, squared: the noisiest tenth of the rows": self.runs("auto-squared", "noisiest"),
            "90%, padding: the noisiest tenth of the rows": self.runs("auto-padding", "noisiest"),
            "90% interval": self.runs("auto-interval", "coverage"),
            "98%, among five shares": self.joined(["five-shares"], "coverages", lambda rows: rows[0][-1]),
        }
        for title, runs in promises.items():
            if runs:
                yield [title, share(runs), f"{min(runs.values()):.1%}", f"{max(runs.values()):.1%}"]

    def groups(self) -> Iterator[list[str]]:
        yield ["Method", "Loss to crepes", "Coverage", "Lowest group", "In standard errors"]
        for method, loss, title in (
            ("crepes", "squared", "LightGBM and crepes, by carrier"),
            ("carrier-squared", "squared", '`by="carrier"`, squared'),
            ("carrier-padding", "padding", '`by="carrier"`, padding'),
            ("carrier-origin", "squared", '`by=["carrier", "origin"]`, squared'),
        ):
            records = self.results.get(method, {}).values()
            groups = [group for record in records for group in record["groups"].values()]
            rows, shares = (
                np.array([group for group in groups if group[0] >= FEWEST_GROUP_ROWS]).reshape(-1, 2).T
            )
            if len(rows):
                # Both the test rows and the calibration rows, 0.6 times as many, are a draw.
                errors = (shares - COVER) / np.sqrt(COVER * (1 - COVER) * (1 + 1 / 0.6) / rows)
                ratio = number(geometric(ratios(self.runs(method, loss), self.runs("crepes", loss))))
                coverage = share(self.runs(method, "coverage"))
                yield [title, ratio, coverage, f"{shares[errors.argmin()]:.1%}", f"{errors.min():+.1f}"]

    def growth(self) -> Iterator[list[str]]:
        yield ["Flights", "Fit time, s", "Peak memory, GB"]
        for sizes in zip(
            *(record["sizes"] for record in self.results.get("growth", {}).values()), strict=True
        ):
            seconds, peak = (
                np.mean([size["seconds"] for size in sizes]),
                max(size["gigabytes"] for size in sizes),
            )
            yield [f"{sizes[0]['rows']:,}", number(float(seconds), 1), number(peak)]

    def markdown(self) -> str:
        tables = {
            "Methods": self.methods,
            "The strongest peers": self.peers,
            "Comparisons": self.comparisons,
            "The default on each set": self.sets,
            "Coverage": self.coverages,
            "Groups": self.groups,
            "Monotone bounds": self.monotone,
            "Size": self.growth,
        }
        lines = []
        for title, table in tables.items():
            header, *rows = table()
            if rows:
                cells = [header, ["---"] * len(header), *rows]
                lines += [f"### {title}", "", *(f"| {' | '.join(row)} |" for row in cells), ""]
        return "\n".join(lines)

    def draw(self, path: Path) -> None:
        figure = Figure(figsize=(9, 4), layout="constrained")
        titles = {key: title for key, title in TITLES.items() if key.format(loss="squared") in self.results}
        for axes, loss in zip(figure.subplots(1, 2, sharey=True), LOSSES, strict=True):
            for place, method in enumerate(titles):
                runs, colour = self.to_best(method, loss), "#0b6bb5" if "{" in method else "#666666"
                axes.plot(
                    by_set(runs), [place] * len(by_set(runs)), "o", color=colour, alpha=0.3, markersize=4
                )
                axes.plot(geometric(runs), place, "D", color=colour)
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set(xscale="log", title=f"{loss.title()} loss", xlabel="Ratio to the best baseline")
            axes.set_xticks([0.6, 0.8, 1, 1.5, 2, 3], ["0.6", "0.8", "1", "1.5", "2", "3"])
            axes.set_yticks(range(len(titles)), [title.replace("`", "") for title in titles.values()])
            axes.set_ylim(len(titles) - 0.5, -0.5)
            axes.minorticks_off()
            axes.spines[["top", "right"]].set_visible(False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)


def ratios(above: Runs, below: Runs) -> Runs:
    return {run: value / below[run] for run, value in above.items() if run in below}


def of_set(runs: Runs, name: str) -> Runs:
    return {run: value for run, value in runs.items() if run[0] == name}


def by_set(runs: Runs) -> list[float]:
    return [geometric(of_set(runs, name)) for name in sorted({name for name, _ in runs})]


def mean(runs: Runs) -> float:
    return float(np.mean(list(runs.values()))) if runs else np.nan


def geometric(runs: Runs) -> float:
    return float(np.exp(mean({run: np.log(value) for run, value in runs.items()})))


def mean_and_worst(runs: Runs) -> list[str]:
    return [number(geometric(runs)), number(max(by_set(runs), default=np.nan))]


def number(value: float, digits: int = 2) -> str:
    return "-" if np.isnan(value) else f"{value:.{digits}f}"


def share(runs: Runs) -> str:
    return f"{mean(runs):.1%}" if runs else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--chart", type=Path, help="the chart, such as docs/images/benchmarks.png")
    parser.add_argument("--page", type=Path, help="a page to put the tables in, such as docs/benchmarks.md")
    arguments = parser.parse_args()
    summary = Summary(read_results(arguments.results))
    if not summary.results:
        parser.error(f"{arguments.results} holds no results. Run python -m benchmarks.losses first.")
    print(summary.markdown())
    if arguments.page:
        before, _, after = arguments.page.read_text().split(MARKER)
        arguments.page.write_text(f"{before}{MARKER}\n\n{summary.markdown()}\n{MARKER}{after}")
    if arguments.chart:
        summary.draw(arguments.chart)


if __name__ == "__main__":
    main()
