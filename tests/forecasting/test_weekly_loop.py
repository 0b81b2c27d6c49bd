"""A saved forecaster through the commands, Monday after Monday."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import coverfit

FORECAST = "forecast sales.csv -t units --time week --series sku --horizon 3 --learner linear"
FILES = "m.coverfit sales.csv"


@pytest.fixture(autouse=True)
def write_sales(shop, demand, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(values=demand[:, :60], **columns):
        X, y = shop.rows(values, **columns)
        X.with_columns(y).write_csv("sales.csv")

    write()
    return write


def test_predict_repeats_the_forecast_and_reads_the_file_as_the_fit_did(run, demand):
    weeks = [f"{2020 + week // 53}-W{week % 53 + 1:02}" for week in range(60)]
    sheet = pl.DataFrame(demand[:, :60].round(1), weeks).insert_column(0, pl.Series("sku", range(40)))
    sheet.with_columns(sku="00" + pl.col("sku").cast(str)).write_csv(
        "sales.csv", separator=";", decimal_comma=True
    )
    first = run("forecast sales.csv --wide periods --horizon 2 --learner linear --expected --save m.coverfit")
    assert run(f"predict {FILES} --expected").stdout == first.stdout
    lines = run(f"predict {FILES} --last --cover 50%,99%").stdout.splitlines()
    assert len(lines) == 41 and lines[0].count("bound") == 2 and lines[1].startswith("000;2021-03-01;2;")


def test_predict_takes_the_plan(run, write_sales, shop, demand):
    promo = np.random.default_rng(0).random((40, 63)) < 0.2
    write_sales((demand[:, :63] * (1 + promo))[:, :60], promo=promo)
    shop.rows(demand[:, :63], promo=promo)[0].write_csv("plan.csv")
    first = run(f"{FORECAST} --future plan.csv --save m.coverfit")
    assert run(f"predict {FILES} --future plan.csv").stdout == first.stdout
    assert "--future" in run(f"predict {FILES}", 2).stderr
    assert "would overwrite" in run(f"predict {FILES} --future plan.csv -o plan.csv", 2).stderr


def test_the_commands_agree_with_the_class_that_python_saved(run, write_sales, shop, demand, fitted):
    fitted.save("m.coverfit")
    write_sales(demand[:, :80])
    X, y = shop.rows(demand[:, :80])
    assert json.loads(run(f"check {FILES} --json").stdout) == fitted.check(X, y).to_dict()
    replayed = json.loads(run(f"backtest {FILES} --json --every 10 --start 70%").stdout)
    expected = coverfit.backtest(fitted, X, y, every=10, start=0.7).to_dict()
    assert [each["rows"] for each in replayed["periods"]] == [each["rows"] for each in expected["periods"]]
    assert replayed["fill_rates"] == pytest.approx(expected["fill_rates"], abs=1e-3)
    model = coverfit.load("m.coverfit").update(X, y)
    assert "Counted 800 new outcomes" in run(f"update {FILES} -o m.coverfit").stderr
    run(f"predict {FILES} -o bounds.csv")
    assert pl.read_csv("bounds.csv")["bound"].to_numpy() == pytest.approx(model.predict(X, y)["bound"], 1e-4)


def test_a_broken_promise_has_its_exit_status(run, write_sales, demand, fitted):
    fitted.save("m.coverfit")
    run(f"check {FILES}", 3)
    write_sales(demand[:, :80] * np.r_[np.ones(60), 1.4 ** np.arange(20)])
    run(f"check {FILES}", 1)


@pytest.mark.parametrize("command", ["report", "backtest"])
def test_the_page_is_that_of_the_forecast(run, fitted, command):
    fitted.save("m.coverfit")
    run(f"{command} {FILES} -o page.html")
    assert "Largest: s039" in Path("page.html").read_text()


def test_the_column_of_stock_outs_is_remembered(run, write_sales, demand):
    write_sales(left=np.tile(1 + np.arange(60), (40, 1)))
    run(f"{FORECAST} --save m.coverfit")
    left = np.tile(np.arange(62) < 60, (40, 1)).astype(float)
    write_sales(demand[:, :62] * (0.7 + 0.3 * left), left=left)
    unmarked, marked = (run(f"predict {FILES} {option}").stdout for option in ("", "--censored left=0"))
    assert (pl.read_csv(marked.encode())["bound"] / pl.read_csv(unmarked.encode())["bound"]).mean() > 1.01
    run(f"update {FILES} --censored left=0 -o m.coverfit")
    assert run(f"predict {FILES}").stdout == run(f"predict {FILES} --censored left=0").stdout
    write_sales(demand[:, :62])
    run(f"update {FILES} --censored false -o m.coverfit")
    for command in (f"predict {FILES}", f"check {FILES}", f"update {FILES} -o m.coverfit"):
        assert "has no column 'left', which marks" in run(command, 2).stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"predict {FILES} --explain --prefix a", "Leave out --prefix and --explain."),
        (f"check {FILES} --weight units", "Leave out --weight."),
        (f"report {FILES} -o page.html --row-name box", "Leave out --row-name."),
        (f"backtest {FILES} --cover 80% --time week", "Leave out --time and --cover."),
        (f"backtest {FILES} --stock", "Leave out --stock."),
        (f"backtest {FILES} --refit 5 -o page.html", "Leave out --refit."),
        (f"backtest {FILES} --every month", "a whole number of periods"),
        ("backtest m.coverfit", "Name the history's file"),
        ("backtest sales.csv --time week", "--target"),
        ("backtest sales.csv -t units --time week -o page.html", "Leave out --output."),
        (f"recalibrate {FILES} -o m.coverfit", "coverfit update"),
        ("export m.coverfit -o m.onnx", "coverfit predict"),
        (f"{FORECAST} --save sales.csv", "would overwrite"),
    ],
)
def test_what_does_not_apply_is_refused_with_the_remedy(run, fitted, line, words):
    fitted.save("m.coverfit")
    assert words in run(line, 2).stderr


def test_a_model_of_rows_refuses_a_forecasters_options(run):
    run("fit sales.csv -t units --features week --learner linear -o m.coverfit")
    assert "Leave out --future." in run(f"predict {FILES} --future sales.csv", 2).stderr
    assert "Leave out --last." in run(f"predict {FILES} --last", 2).stderr
    assert "holds no forecaster" in run(f"backtest {FILES}", 2).stderr


def test_predict_loads_no_trainer(run):
    write_stock(np.arange(40) + 1)
    run(f"{FORECAST} --fill-rate 95% --items stock.csv --save m.coverfit")
    code = (
        f"import sys; from coverfit.cli import app\n"
        f"app('{ORDERS}'.split(), standalone_mode=False)\n"
        "print({'torch', 'lightgbm', 'matplotlib', 'coverfit.fitting'} & set(sys.modules))"
    )
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout == "set()\n" and pl.read_csv("orders.csv").height == 40


ORDERS = f"predict {FILES} --items stock.csv -o orders.csv"


def write_stock(on_hand, lead_time=1, on_order=0):
    skus = pl.DataFrame({"sku": [f"s{each:03}" for each in range(len(on_hand))], "on_hand": on_hand})
    skus.with_columns(lead_time=lead_time, on_order=on_order).write_csv("stock.csv")


@pytest.mark.parametrize("promise", ["--cover 90%", "--fill-rate 98%"])
def test_the_same_monday_twice_changes_nothing(run, write_sales, demand, promise):
    def monday():
        run(f"update {FILES} --censored left=0 -o m.coverfit")
        run(ORDERS)
        return Path("m.coverfit").read_bytes(), Path("orders.csv").read_bytes()

    left = np.random.default_rng(0).integers(0, 20, demand.shape)
    write_sales(left=left)
    write_stock(np.arange(40))
    run(
        f"{FORECAST} {promise} --censored left=0 --items stock.csv --review 2 --save m.coverfit -o orders.csv"
    )
    first = Path("m.coverfit").read_bytes(), Path("orders.csv").read_bytes()
    assert monday() == first
    write_sales(demand[:, :61], left=left)
    second = monday()
    assert second[0] != first[0] and second[1] != first[1]
    assert monday() == second
    write_sales(left=left)
    assert (
        "ends with 2023-02-20, and the model has counted the weeks up to 2023-02-27" in run(ORDERS, 2).stderr
    )


def test_stock_outs_that_are_not_marked_are_refused(run):
    write_stock(np.arange(40))
    assert "nothing on hand for 1 product" in run(f"{FORECAST} --items stock.csv", 2).stderr
    write_stock(np.arange(40) + 1)
    run(f"{FORECAST} --items stock.csv --save m.coverfit")
    write_stock(np.arange(40))
    for command in (ORDERS, f"check {FILES}", f"update {FILES} -o m.coverfit"):
        assert "does not say which periods sold out" in run(command, 2).stderr
    run(f"update {FILES} --censored false -o m.coverfit")
    run(ORDERS)


def test_its_own_stock_outs_start_no_spiral(run, write_sales):
    """A low share, so that many weeks sell out and a spiral would show soon."""
    products, first, weeks = 60, 50, 70
    random, means = np.random.default_rng(0), np.geomspace(20, 200, products)[:, None]
    demand = random.poisson(means * random.gamma(12, 1 / 12, (products, weeks)))
    sales, left, coming = demand.copy(), np.ones_like(demand), np.zeros(products, int)
    left[:, :first] = np.ceil(means * 2) + np.arange(first) % 2
    for week in range(first, weeks):
        write_sales(sales[:, :week], left=left)
        write_stock(left[:, week - 1], on_order=coming)
        if week == first:
            run(f"{FORECAST} --cover 60% --censored left=0 --items stock.csv --save m.coverfit")
            Path("first.coverfit").write_bytes(Path("m.coverfit").read_bytes())
        run(f"update {FILES} -o m.coverfit")
        run(ORDERS)
        stock, coming = left[:, week - 1] + coming, pl.read_csv("orders.csv")["order"].to_numpy()
        sales[:, week] = np.minimum(demand[:, week], stock)
        left[:, week] = stock - sales[:, week]
    assert 0.6 <= np.mean(sales[:, -10:] == demand[:, -10:]) < 0.8

    def bounds_without_marks(values):
        write_sales(values[:, : weeks - 1])
        run("update first.coverfit sales.csv --censored false -o m.coverfit")
        run(f"{ORDERS} --censored false")
        return pl.read_csv("orders.csv")["bound"]

    marked, from_demand = pl.read_csv("orders.csv")["bound"], bounds_without_marks(demand)
    assert (marked / from_demand).mean() == pytest.approx(1, abs=0.025)
    assert (bounds_without_marks(sales) / from_demand).mean() < 0.975
