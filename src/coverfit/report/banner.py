"""The top of a report: the worst thing that the page shows, in plain words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from coverfit.evaluation.coverage import Coverage
from coverfit.evaluation.evaluation import Evaluation, ShareResult
from coverfit.evaluation.verdict import HEADLINES, Verdict
from coverfit.promise.certificate import Certificate
from coverfit.report.page_parts import MOST_DETAILED, Banner
from coverfit.wording import counted, join, percent, share_text

LUCK = "The luck of the rows that calibrated the model may explain this, so the promise is not called broken."
CONFIDENCE = "fit with a confidence such as 95%."
MOST_TOLD = 3
MANY_PERIODS = 1.6  # widens a period's range to what the unluckiest of a few dozen would need


class Weakness(NamedTuple):
    """A set of rows that the page shows below its share."""

    where: str  # follows "rows"
    part: Coverage
    share: float
    promised: bool = False
    clear: bool = True  # False where the page shows many like it, and one may well be so low by chance

    def __str__(self) -> str:
        part = self.part
        counts = f"Of the {counted(part.rows, 'row')}{self.where}, {share_text(part.coverage)} are covered"
        if self.promised:
            return f"{counts}, for a promise of {percent(self.share)}."
        return f"{counts}. " + (
            "The promise is not about them alone." if self.clear else "That may be chance."
        )


def banner_of(verdict: Verdict | None, evaluation: Evaluation, certificate: Certificate) -> Banner:
    if verdict is None:
        text = (
            "This model counts its training rows and promises nothing about others, so there is no verdict."
        )
        return Banner("open", "A count, not a forecast", [text], _evidence(certificate, evaluation))
    counts = "the counts are under “Every share”" if len(verdict.overall) > MOST_DETAILED else ""
    # Each count reads better on a line of its own.
    text = ": ".join(filter(None, [verdict.shortfall, "\n".join(verdict.details(".\n", counts))]))
    lines = [line[:1].upper() + line[1:] for line in text.split("\n")]
    found = [weakness for result in evaluation.results for weakness in _weaknesses(evaluation, result)]
    # The verdict has said what is broken.
    broken = {
        "" if each.column is None else f" with {each.column} {each.group}"
        for each in verdict.findings
        if each.broken
    }
    found = sorted(
        (each for each in found if each.where not in broken),
        key=lambda each: (not each.clear, each.part.coverage - each.share),
    )
    distinct = list({each.where: each for each in reversed(found)}.values())
    distinct.sort(key=found.index)
    doubted = [each for each in distinct if each.promised]
    told = [each for each in distinct if each in distinct[:MOST_TOLD] or each in doubted[:1]]
    lines += map(str, told)
    if more := len(distinct) - len(told):
        lines.append(f"The tables below show {more:,} more that fall short.")
    if doubted and verdict.status != "broken":
        lines.append(LUCK if evaluation.promise.confidence else f"{LUCK} To guard against it, {CONFIDENCE}")
    return Banner(*_headline(verdict, distinct), lines, _evidence(certificate, evaluation))


def _headline(verdict: Verdict, weaknesses: list[Weakness]) -> tuple[str, str]:
    """With its tone first."""
    headline = HEADLINES[verdict.status]
    if verdict.status == "broken":
        broken = sorted((each for each in verdict.findings if each.broken), key=lambda each: each.coverage)
        if all(each.column is not None for each in broken):
            names = list(dict.fromkeys(f"{each.column} {each.group}" for each in broken))
            headline += f" for {join(names if len(names) < 3 else [names[0], f'{len(names) - 1:,} more'])}"
        return "bad", headline
    if not weaknesses or not weaknesses[0].clear:
        return "good" if verdict.status == "holds" else "open", headline
    worst = weaknesses[0]
    share = "none" if worst.part.coverage == 0 else f"only {share_text(worst.part.coverage)}"
    finding = f"{share} of the rows{worst.where} are covered"
    if any(each.promised for each in weaknesses) and verdict.status == "holds":
        return "open", f"The promise is in doubt: {finding}"
    return "open", f"{headline}{' overall' if verdict.status == 'holds' else ''}, but {finding}"


def _weaknesses(evaluation: Evaluation, result: ShareResult) -> Iterator[Weakness]:
    share = result.share
    if result.overall.high < share:
        yield Weakness("", result.overall, share, promised=True)
    for column, groups in result.groups.items():
        for group in groups:
            if group.high < share or group.coverage == 0:
                promised = (column, group.name) in evaluation.promised_groups
                yield Weakness(f" with {column} {group.name}", group, share, promised)
    for period in result.periods:
        if period.high < share:
            clear = period.coverage + MANY_PERIODS * (period.high - period.coverage) < share
            yield Weakness(f" of {period.name}", period, share, clear=clear)
    for part in result.weak_slices[:1]:  # the others mostly overlap it
        yield Weakness(f" where {part.name}", part, share)


def _evidence(certificate: Certificate, evaluation: Evaluation) -> str:
    if certificate.holds_on == "training":
        return "The evidence is counted, on the training rows themselves."
    if certificate.evidence == "counted":
        text = (
            f"The evidence is counted: the promise was set on {certificate.rows:,} rows kept out of training."
        )
    else:
        reasons = [
            reason
            for applies, reason in (
                (certificate.folds, "the promise was set on rows that also taught the model"),
                (certificate.censored, "some outcomes in fitting were cut short"),
                (certificate.time, "later rows may differ from earlier ones"),
            )
            if applies
        ]
        text = "The evidence is estimated, not counted" + (f": {join(reasons)}." if reasons else ".")
    if evaluation.censored:
        text += (
            f" With {counted(evaluation.censored, 'outcome')} cut short, this page's figures are estimates."
        )
    return text
