"""The top of a page: the verdict on the promise, and apart from it the rows that are covered less often."""

from __future__ import annotations

from collections.abc import Iterator

from coverfit.evaluation.coverage import Coverage
from coverfit.evaluation.evaluation import Evaluation, ShareResult
from coverfit.evaluation.verdict import Verdict
from coverfit.promise.certificate import Certificate
from coverfit.report.page_parts import MOST_DETAILED, Banner
from coverfit.wording import counted, join, percent, share_text

TONES = {"holds": "good", "broken": "bad", "too few rows": "open"}
MOST_TOLD = 3
MANY_PERIODS = 1.6  # widens a period's range to what the unluckiest of a few dozen would need


def verdict_banner(verdict: Verdict, evidence: str, counts: str = "") -> Banner:
    """`counts` takes the place of the overall counts."""
    # Each count reads better on a line of its own.
    lines = "\n".join(verdict.details(".\n", counts)).split("\n")
    lines = [line[:1].upper() + line[1:] for line in lines]
    return Banner(TONES[verdict.status], verdict.headline, lines, evidence)


def banner_of(evaluation: Evaluation, certificate: Certificate) -> Banner:
    evidence = _evidence(certificate, evaluation)
    if evaluation.verdict is None:
        text = "This model counts its training rows and promises nothing about others"
        return Banner("open", "A count, not a forecast", [f"{text}, so there is no verdict."], evidence)
    counts = "the counts are under “Every share”" if len(evaluation.results) > MOST_DETAILED else ""
    return verdict_banner(evaluation.verdict, evidence, counts)


def weak_spots(evaluation: Evaluation) -> list[str]:
    """Sentences on the sets of rows that have no promise of their own and clearly fall short, worst first."""
    if evaluation.verdict is None:
        return []
    found = [(*each, result.share) for result in evaluation.results for each in _short(evaluation, result)]
    told: dict[str, str] = {}
    for where, part, share in sorted(found, key=lambda each: each[1].coverage - each[2]):
        rows, figure = f"the {counted(part.rows, 'row')} {where}", share_text(part.coverage)
        text = f"Of {rows}, {figure} are covered"
        if evaluation.promise.fill_rate:
            text = f"In {rows}, {figure} of the demand is met"
        told.setdefault(where, text + (f", for {percent(share)}." if len(evaluation.results) > 1 else "."))
    lines = list(told.values())[:MOST_TOLD]
    if more := len(told) - len(lines):
        lines.append(f"The tables below show {more:,} more that fall short.")
    return lines


def _short(evaluation: Evaluation, result: ShareResult) -> Iterator[tuple[str, Coverage]]:
    """Each with words that follow "rows"."""
    for column, groups in result.groups.items():
        for group in groups:
            if group.high < result.share and (column, group.name) not in evaluation.promised_groups:
                yield f"with {column} {group.name}", group
    for period in result.periods:
        if period.coverage + MANY_PERIODS * (period.high - period.coverage) < result.usual:
            yield f"of {period.name}", period
    for part in result.weak_slices[:1]:  # the others mostly overlap it
        yield f"where {part.name}", part


def _evidence(certificate: Certificate, evaluation: Evaluation) -> str:
    if certificate.holds_on == "training":
        return "The evidence is counted, on the training rows themselves."
    if certificate.evidence == "counted":
        rows = f"{certificate.rows:,} rows kept out of training"
        text = f"The evidence is counted: the promise was set on {rows}."
    else:
        possible = {
            "the promise was set on rows that also taught the model": certificate.folds,
            "some outcomes in fitting were cut short": certificate.censored,
            "demand has no known largest value": certificate.promise.fill_rate,
            "later rows may differ from earlier ones": certificate.time,
        }
        reasons = [reason for reason, applies in possible.items() if applies]
        text = "The evidence is estimated, not counted" + (f": {join(reasons)}." if reasons else ".")
    if evaluation.censored:
        outcomes = counted(evaluation.censored, "outcome")
        text += f" With {outcomes} cut short, this page's figures are estimates."
    return text
