import base64
import html
import json
import re
from datetime import date
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import coverfit
from coverfit.report import drawing, plot_groups, rendering, write_comparison, write_report


def words(path):
    text = re.sub(r"<style>.*</style>|<[^>]*>", " ", path.read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def test_the_report_gives_the_promise_the_verdict_and_the_count(report_page, model, outcomes):
    covered = (model.predict(outcomes[0]) >= outcomes[1].to_numpy()).sum()
    for phrase in ("At least 90% of new rows", "The promise holds", f"{covered} of 600 rows", "by shop"):
        assert phrase in words(report_page)


def test_the_pages_refer_to_nothing_outside(report_page, comparison_page):
    for page in (report_page.read_text("utf-8"), comparison_page.read_text("utf-8")):
        assert set(re.findall(r'(?:src|srcset|href)="(.{5})', page)) == {"data:"}
        assert not re.search(r"<script|url\(|@import", page)


def test_names_stay_text_in_the_figures(report_page):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)', report_page.read_text("utf-8"))
    texts = {text for image in images for text in ElementTree.fromstring(base64.b64decode(image)).itertext()}
    assert {"cost $_$ <b>", r"$\frac{ & $", "東京", "<script>alert(1)</script>"} <= texts


def test_the_users_style_neither_changes_a_page_nor_is_changed(comparison, comparison_page, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "black"}):
        before = dict(dict.items(matplotlib.rcParams))
        write_comparison(comparison, tmp_path / "again.html")
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert (tmp_path / "again.html").read_bytes() == comparison_page.read_bytes()


def test_the_comparison_page_gives_the_conclusion_and_the_costs(comparison, comparison_page):
    scores = comparison.contests[0.9].scores
    ours, *others = (score.loss for score in scores.values())
    excess = f"{min(others) / ours - 1:.0%} more, within chance"
    for phrase in (
        "No clear winner",
        "within chance of the shifted mean model",
        excess,
        "What each share costs",
        "99.9% is left out",
    ):
        assert phrase in words(comparison_page)


def test_a_training_count_of_several_intervals_gets_no_verdict(tmp_path):
    X = np.arange(60.0)[:, None]
    y = X[:, 0] + np.random.default_rng(0).normal(size=60)
    model = coverfit.BoundRegressor([0.5, 0.8], side="both", holds_on="training", learner="linear").fit(X, y)
    assert write_report(model, X, y, path=tmp_path / "page.html") is None
    text = words(tmp_path / "page.html")
    assert all(phrase in text for phrase in ("not a forecast", "30 of 60 rows", "48 of 60 rows"))
    assert not re.search("promise holds|llowing for chance|confidence", text)


def test_the_report_command_shows_a_broken_promise_and_spares_its_inputs(
    model, outcomes, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model.save("model.coverfit")
    outcomes[0].with_columns(outcomes[1] + 3).write_csv("late.csv")
    assert "The promise is broken" in run("report model.coverfit late.csv -o page.html").stdout
    assert "The promise is broken" in words(tmp_path / "page.html")
    for output in ("late.csv", "model.coverfit"):
        assert "would overwrite" in run(f"report model.coverfit late.csv -o {output}", 2).stderr


def test_the_compare_command(outcomes, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = outcomes[0].with_columns(outcomes[1].alias("cost"))
    rows[:200].write_csv("past.csv")
    rows[200:].write_csv("new.csv")
    line = "compare past.csv -t cost --cover 80% --loss padding --learner linear --test new.csv"
    found = json.loads(run(f"{line} --shares none --json -o page.html").stdout)
    assert (found["fitted_rows"], found["test_rows"], found["loss_name"]) == (200, 400, "padding")
    assert [contest["share"] for contest in found["contests"]] == [0.8]
    assert "Loss at 80%" in words(tmp_path / "page.html")
    assert "would overwrite" in run(f"{line} -o new.csv", 2).stderr
    assert "--shares must be a share" in run(f"{line} --shares most", 2).stderr


def test_the_wrong_kind_of_argument_is_named(model, outcomes, tmp_path):
    with pytest.raises(coverfit.CoverfitError, match="got Evaluation"):
        write_report(model.evaluate(*outcomes), *outcomes, path=tmp_path / "page.html")
    with pytest.raises(coverfit.CoverfitError, match="got BoundRegressor"):
        write_comparison(model, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def banner(path):
    tone, text = re.search(r'(?s)class="banner (\w+)">(.*?)</div>', path.read_text("utf-8")).groups()
    return tone, " ".join(html.unescape(re.sub("<[^>]*>", " ", text)).split())


@pytest.mark.parametrize(
    ("by", "city", "late", "status", "headline", "aside"),
    [
        (None, "Oslo", 40, "too few rows", "Too few rows to tell", "Of the 40 parcels where city is Oslo, 0"),
        ("city", "Front row", 5, "holds", "The promise holds", "Of the 5 parcels with city Front row, 0"),
        ("city", "Oslo", 40, "broken", "The promise is broken for city Oslo", ""),
        ("city", "Oslo", 1, "holds", "The promise holds", ""),
    ],
)
def test_a_city_that_is_never_covered_breaks_only_its_own_promise(
    tmp_path, monkeypatch, by, city, late, status, headline, aside
):
    monkeypatch.setattr(rendering, "_image", lambda *_: "")
    X, y = {"city": ["Rome", "Oslo"] * 100}, np.arange(200) % 50
    model = coverfit.BoundRegressor(by=by, learner="linear", calibration_size=0.5).fit(X, y)
    new, path = ({"city": ["Rome"] * 900 + [city] * late}, [0] * 900 + [99] * late), tmp_path / "page.html"
    verdict, evaluation = model.check(*new), model.evaluate(*new)
    assert (verdict.status, verdict.headline) == (status, headline)
    assert write_report(model, *new, path=path, row_name="parcel") == evaluation.verdict == verdict
    assert str(verdict) in str(evaluation) and headline in evaluation._repr_html_()
    tone, text = banner(path)
    assert tone == {"holds": "good", "broken": "bad", "too few rows": "open"}[status]
    assert text.startswith(headline.replace("rows", "parcels"))
    assert "The evidence is counted" in text
    if aside:
        assert f"Outside the promise {aside}" in words(path) and aside not in text


def test_one_low_group_among_many_is_marked_only_if_the_verdict_calls_it_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "_image", lambda *_: "")
    X, y = {"shop": [f"s{row // 200}" for row in range(3000)]}, np.arange(3000) * 37 % 200
    model = coverfit.BoundRegressor(by="shop", learner="linear").fit(X, y, calibration=(X, y + 0.5))
    for late, status, marks in [(11, "holds", []), (40, "broken", ["broken"])]:
        fresh = y + late * (np.arange(3000) < 200)
        evaluation = model.evaluate(X, fresh)
        assert min(group.high for group in evaluation.groups["shop"]) < 0.9
        assert write_report(model, X, fresh, path=tmp_path / "page.html").status == status
        assert ("s0" in banner(tmp_path / "page.html")[1]) == bool(marks)
        ax = plot_groups(evaluation, ax=Figure().add_subplot())
        assert [line.get_label() for line in ax.lines if line.get_color() == drawing.ORANGE] == marks


@pytest.mark.parametrize("roles", [{"cluster": "id"}, {"row_id": "id", "time": "day"}], ids=str)
def test_columns_that_only_name_rows_are_not_ranked(outcomes, roles, tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "_image", lambda *_: "")
    X, y = outcomes[0].with_row_index("id"), outcomes[1]
    model = coverfit.BoundRegressor(learner="linear", calibration_size=0.3, **roles).fit(X, y)
    write_report(model, X, y, path=tmp_path / "page.html")
    assert "size $^$ moves it most" in words(tmp_path / "page.html")


def test_a_page_says_what_it_describes_in_the_users_words(model, outcomes, comparison, tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "_image", lambda *_: "")
    path, options = tmp_path / "page.html", {"title": "<b>A row", "unit": "days", "source": "rows.csv"}
    write_report(model, *outcomes, path=path, row_name="delivery", model_name="june.coverfit", **options)
    report = words(path)
    write_comparison(comparison, path, row_name="order,orders", **options)
    for text, rows in ((report, "600 deliveries"), (words(path), "400 orders")):
        assert all(phrase in text for phrase in (f"rows.csv: {rows}", f"{date.today():%B %Y}", " days"))
        assert not re.search(r"(?i)\brows?\b", text.replace("<b>A row", "").replace("rows.csv", ""))
    assert "june.coverfit" in report and "size $^$ moves it most" in report
