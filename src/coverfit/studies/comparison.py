"""The result of `compare`, and its wording."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from coverfit.evaluation.evaluation import loss_words
from coverfit.promise.certificate import sentence
from coverfit.promise.promise import Promise
from coverfit.wording import amount, join, percent, share_text, text_table

OURS = "coverfit"
PHRASES = {
    OURS: "coverfit",
    "constant": "a constant",
    "shifted mean": "the shifted mean model",
    "quantile": "the calibrated quantile model",
}
UNEQUAL = 0.005  # of the rows: ties that cover this many more are worth a note

TextTable = list[list[str]]  # a table, header first


@dataclass(frozen=True)
class Score:
    """One method at one share, on the test rows."""

    method: str
    loss: float  # at equal coverage
    room: float  # at equal coverage: the median width, or the median distance from covered outcomes
    coverage: float  # as calibrated, before the shift to equal coverage
    shifted_coverage: float  # above the share only where ties force it
    gap: float  # this loss minus coverfit's
    gap_low: float  # the gap's range, with 95% confidence
    gap_high: float

    @property
    def standing(self) -> str:
        """One of "better" and "worse" than coverfit, and "within chance"."""
        return "worse" if self.gap_low > 0 else "better" if self.gap_high < 0 else "within chance"


@dataclass(frozen=True)
class Contest:
    share: float
    scores: dict[str, Score]  # by method, coverfit first

    @property
    def ours(self) -> Score:
        return self.scores[OURS]

    @property
    def baselines(self) -> list[Score]:
        """From the least loss to the most."""
        others = (score for score in self.scores.values() if score.method != OURS)
        return sorted(others, key=lambda score: score.loss)

    @property
    def winner(self) -> str | None:
        """The best baseline that clearly beats coverfit, coverfit if it clearly beats all, or else None."""
        if better := [score.method for score in self.baselines if score.standing == "better"]:
            return better[0]
        return OURS if all(score.standing == "worse" for score in self.baselines) else None


@dataclass(frozen=True, repr=False)
class Comparison:
    """coverfit beside three baselines, on rows that none of them has seen."""

    promise: Promise
    target: str | None
    loss_name: str
    fitted_rows: int
    test_rows: int
    test_kind: str  # such as "chosen at random"
    contests: dict[float, Contest]  # by share, ascending: the promised ones, and those of the cost curve
    skipped: dict[float, str]  # the shares of the curve that could not be fitted, and why

    @property
    def promised(self) -> list[Contest]:
        return [self.contests[share] for share in self.promise.shares]

    @property
    def winner(self) -> str | tuple[str | None, ...] | None:
        """The method that clearly wins, or None. With several promised shares, a tuple over them."""
        winners = tuple(contest.winner for contest in self.promised)
        return winners[0] if len(winners) == 1 else winners

    @property
    def setting(self) -> str:
        return (
            f"Each method was given the same {self.fitted_rows:,} rows, and tested on {self.test_rows:,} "
            f"others, {self.test_kind}."
        )

    @property
    def left_out(self) -> list[str]:
        return [f"{percent(share)} is left out. {reason}" for share, reason in self.skipped.items()]

    def heading(self, contest: Contest) -> str:
        measure = loss_words(self.loss_name)
        return f"Mean {measure} when each method is moved to cover {percent(contest.share)} of the test rows"

    def outcome(self, contest: Contest) -> tuple[str, str]:
        """A headline, and the words that follow it."""
        ours, winner = contest.ours, contest.winner
        if winner == OURS:
            best = contest.baselines[0]
            return "coverfit wins", f"{_less(ours, best)} than the best baseline, {PHRASES[best.method]}."
        if winner is not None:
            saving = _less(contest.scores[winner], ours)
            return f"{PHRASES[winner].capitalize()} wins", f"{saving} than coverfit."
        level = [PHRASES[score.method] for score in contest.baselines if score.standing == "within chance"]
        return "No clear winner", f"coverfit is within chance of {join(level)}."

    def conclusion(self, contest: Contest) -> str:
        return ": ".join(self.outcome(contest))

    def notes(self, contest: Contest) -> list[str]:
        tied = [
            f"{PHRASES[score.method]} {share_text(score.shifted_coverage)}"
            for score in contest.scores.values()
            if score.shifted_coverage > contest.share + UNEQUAL + 1 / self.test_rows
        ]
        return [f"Some rows can only be covered together, so these cover more: {join(tied)}."] if tied else []

    def methods_table(self, contest: Contest) -> TextTable:
        rows = [
            [score.method, amount(score.loss), _against(score, contest.ours), share_text(score.coverage)]
            for score in (contest.ours, *contest.baselines)
        ]
        return [["Method", "Loss", "Against coverfit", "Covered before the move"], *rows]

    def costs_table(self) -> TextTable:
        room = "Typical width" if self.promise.side == "both" else "Typical room"
        rows = [
            [
                percent(share),
                amount(contest.ours.room),
                amount(contest.ours.loss),
                f"{amount(contest.baselines[0].loss)} ({contest.baselines[0].method})",
                contest.winner or "not clear",
            ]
            for share, contest in self.contests.items()
        ]
        return [["Share", room, "Loss", "Best baseline", "Winner"], *rows]

    def costs_notes(self) -> list[str]:
        room = "Room is how far coverfit's bound typically lies from the outcomes that it covers."
        return self.left_out if self.promise.side == "both" else [room, *self.left_out]

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        return {
            "promise": sentence(self.promise),
            **{name: getattr(self, name) for name in ("target", "loss_name", "fitted_rows", "test_rows")},
            "contests": [
                {
                    "share": share,
                    "promised": share in self.promise.shares,
                    "winner": contest.winner,
                    "scores": [asdict(score) for score in contest.scores.values()],
                }
                for share, contest in self.contests.items()
            ],
            "skipped": [{"share": share, "reason": reason} for share, reason in self.skipped.items()],
        }

    def __repr__(self) -> str:
        lines = [f"Promise: {sentence(self.promise)}", self.setting]
        for contest in self.promised:
            lines += ["", f"{self.heading(contest)}:", *_indented(self.methods_table(contest))]
            lines += [*self.notes(contest), self.conclusion(contest)]
        if len(self.contests) > 1 or self.skipped:
            lines += ["", "What each share costs:", *_indented(self.costs_table()), *self.costs_notes()]
        return "\n".join(lines)


def _less(winner: Score, loser: Score) -> str:
    saved = loser.loss - winner.loss
    # A user's own loss may be negative, and then a percentage means nothing.
    return f"{_part(saved / loser.loss) if winner.loss >= 0 else amount(saved)} less loss"


def _against(score: Score, ours: Score) -> str:
    if score.method == OURS:
        return ""
    if score.gap == 0:
        return "the same"
    size = _part(abs(score.gap) / ours.loss) if ours.loss > 0 and score.loss >= 0 else amount(abs(score.gap))
    text = f"{size} {'more' if score.gap > 0 else 'less'}"
    return f"{text}, within chance" if score.standing == "within chance" else text


def _part(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction < 0.0995 or 0.99 < fraction < 1 else f"{fraction:,.0%}"


def _indented(table: TextTable) -> list[str]:
    return [f"  {line}" for line in text_table(table, str.ljust)]
