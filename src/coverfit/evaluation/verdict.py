"""Whether a promise holds on fresh outcomes, in figures and in words."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from coverfit.wording import counted, join, percent

MOST_LINES = 8
HEADLINES = {
    "holds": "The promise holds",
    "broken": "The promise is broken",
    "too few rows": "Too few rows to tell",
}


@dataclass(frozen=True)
class Finding:
    """One share's result, over all rows or in a group with a promise of its own."""

    share: float
    column: str | None  # None for all rows
    group: str | None
    rows: int
    covered: int
    coverage: float  # of the weight, when rows have weights; under a fill rate, the met share of the demand
    clustering: float  # how many of these rows tell as much as one independent row
    p_value: float  # a sound model's chance of so many misses, before the correction for many tests
    broken: bool
    loose: bool
    enough_rows: bool  # to show or rule out misses at twice the promised rate
    weighted: bool
    demand: float | None = None  # under a fill rate: the labels' sum, with their weights

    def __str__(self) -> str:
        place = "" if self.column is None else f" with {self.column} {self.group}"
        digits = max(len(percent(self.share).partition(".")[2]), 1)
        if self.demand == 0:
            return f"there is no demand in the {counted(self.rows, 'row')}{place}"
        if self.demand is not None:
            return (
                f"{self.coverage:.{digits}%} of the {'weighted ' * self.weighted}demand in "
                f"{counted(self.rows, 'row')}{place} is met (for a promise of {percent(self.share)})"
            )
        rows = f"row{place} is" if self.rows == 1 else f"rows{place} are"
        weight = " of the weight" if self.weighted else ""
        return (
            f"{self.covered:,} of {self.rows:,} {rows} covered ({self.coverage:.{digits}%}"
            f"{weight}, for a promise of {percent(self.share)})"
        )


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `check`. `status` is "holds", "broken" or "too few rows"."""

    findings: tuple[Finding, ...]
    can_update: bool = False  # whether the model can follow outcomes, which decides the advice
    seen_rows: int = 0  # those from times that the model has learned from
    brief: bool = False  # the rows span a few days, and the model has no record of how days differ
    unseen_group_rows: int = 0  # those in a group not seen in fitting
    immature_rows: int = 0  # those left out, since the slow outcomes of their period have not come in
    untested: tuple[str, ...] = ()  # the `by` columns none of whose promised groups has a row

    @property
    def overall(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.column is None)

    @property
    def status(self) -> str:
        if any(finding.broken for finding in self.findings):
            return "broken"
        enough = self.rows and not self.untested and all(finding.enough_rows for finding in self.overall)
        return "holds" if enough else "too few rows"

    @property
    def loose(self) -> bool:
        """Whether some bound covers clearly more than it was built to, so that a tighter one would do."""
        return any(finding.loose for finding in self.findings)

    @property
    def rows(self) -> int:
        return self.findings[0].rows if self.findings else 0

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return {
            "status": self.status,
            "loose": self.loose,
            "fill_rate": any(finding.demand is not None for finding in self.findings),
            "rows": self.rows,
            "seen_rows": self.seen_rows,
            "unseen_group_rows": self.unseen_group_rows,
            "message": str(self),
            "overall": [asdict(finding) for finding in self.overall],
            "groups": [asdict(finding) for finding in self.findings if finding.column is not None],
        }

    @property
    def headline(self) -> str:
        """The first words of every text and page that gives a verdict."""
        broken = sorted((each for each in self.findings if each.broken), key=lambda each: each.coverage)
        if broken and all(each.column is not None for each in broken):
            names = list(dict.fromkeys(f"{each.column} {each.group}" for each in broken))
            named = names if len(names) < 3 else [names[0], f"{len(names) - 1:,} more"]
            return f"{HEADLINES['broken']} for {join(named)}"
        short = self.status == "holds" and any(finding.coverage < finding.share for finding in self.overall)
        return HEADLINES[self.status] + (", with a shortfall that chance can explain" if short else "")

    def details(self, separator: str = "; ", counts: str = "") -> list[str]:
        """What follows the headline. `counts` takes the place of the overall counts."""
        remedy = "Update the model with these outcomes" if self.can_update else "Fit again on recent rows"
        counts = counts or separator.join(map(str, self.overall)) or "there are no outcomes yet"
        if self.status == "broken":
            broken = [finding for finding in self.findings if finding.broken]
            lines = [f"{_listed(broken, separator)}. Chance does not explain that. {remedy}."]
            if all(finding.column is not None for finding in broken):
                lines.append(f"Over all groups, {counts}.")
        else:
            lines = [f"{counts}." if self.status == "holds" else f"{counts}. Check again with more outcomes."]
        if loose := [finding for finding in self.findings if finding.loose]:
            loose = [finding for finding in loose if finding.column is None] or loose
            lines.append(
                f"The bound is needlessly loose: {_listed(loose, separator)}. {remedy} to tighten it."
            )
        return lines + self._qualifications()

    def __repr__(self) -> str:
        return f"{self.headline}: " + "\n".join(self.details())

    __str__ = __repr__

    def _qualifications(self) -> list[str]:
        lines = []
        if (clustering := max((finding.clustering for finding in self.overall), default=1)) >= 4:
            lines.append(
                "Misses come in clusters, so these rows count as about "
                f"{max(round(self.rows / clustering), 1):,} independent ones."
            )
        thin = [
            f"{finding.column} {finding.group}"
            for finding in self.findings
            if not (finding.enough_rows or finding.broken)
        ]
        if thin and self.status == "holds":
            lines.append(f"Too few rows to tell for {join(list(dict.fromkeys(thin)))}.")
        if self.untested:
            lines.append(
                f"No row is in a group of {join(self.untested, 'or')} that has a promise of its own."
            )
        if self.unseen_group_rows:
            lines.append(
                f"Groups not seen in fitting hold {self.unseen_group_rows:,} of the rows, and have no "
                "promise of their own. Check how their names are spelled."
            )
        if self.brief and (self.status != "holds" or self.loose):
            lines.append(
                "The rows span only a few days, and an unusual day can look like this. Check a longer "
                "stretch, or fit with a time column, which records how much days differ."
            )
        if self.immature_rows:
            lines.append(
                f"The latest {self.immature_rows:,} rows are left out: their slow outcomes have not come in "
                "yet."
            )
        if self.seen_rows:
            lines.append(
                f"{self.seen_rows:,} of the rows are no later than rows that the model has learned from, "
                "which may flatter it. Check outcomes before the model is given them."
            )
        return lines


def _listed(findings: list[Finding], separator: str) -> str:
    worst = sorted(findings, key=lambda finding: (finding.column is not None, finding.p_value))[:MOST_LINES]
    more = f"; and {len(findings) - len(worst):,} more" if len(findings) > len(worst) else ""
    return separator.join(map(str, worst)) + more
