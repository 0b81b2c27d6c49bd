"""Slurm's files, and bounds that sbatch reads as they are meant."""

import io
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coverfit
from coverfit.datafiles.layout import typed
from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table
from coverfit.errors import CoverfitError
from coverfit.tables.table import Column
from coverfit.units.notation import Notation

K, M, G = 2**10, 2**20, 2**30
# The forms of sbatch --time, as time_str2secs in Slurm's parse_time.c reads them.
TIME_FORMS = ("m", "m:s", "h:m:s", "d-h", "d-h:m", "d-h:m:s")
SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def sbatch_seconds(text):
    for form in TIME_FORMS:
        if found := re.fullmatch(re.sub(r"\w", r"(?P<\g<0>>[0-9]+)", form), text):
            return sum(int(number) * SECONDS[unit] for unit, number in found.groupdict().items())
    raise AssertionError(f"sbatch refuses --time={text}")


def sbatch_megabytes(text):
    """As str_to_mbytes in proc_args.c: a whole number, of megabytes if it is bare. Kilobytes round up."""
    found = re.fullmatch(r"([0-9]+)(?:([KMGT])B?)?", text)
    assert found, f"sbatch refuses --mem={text}"
    return math.ceil(int(found[1]) * 1024 ** ("KMGT".index(found[2] or "M") - 1))


def column(texts, fitted=None):
    return Column.of_text("x", list(texts)).as_quantity(fitted)


def sheet(text):
    Path("sacct.txt").write_text(text.replace(" / ", "\n") + "\n")
    return read_table([Path("sacct.txt")], ReadOptions())


def values(text, name):
    return typed(sheet(text), [name], {"columns": {}})[0][name].to_list()


def bounds(run, model):
    return pl.read_csv(io.StringIO(run(f"predict {model} sacct.txt").stdout), separator="|")["bound"]


times = st.from_regex(r"[0-9]{1,2}-[01]?[0-9](:[0-5][0-9]){0,2}|[0-9]{2}(:[0-5][0-9]){2}", fullmatch=True)
sizes = st.from_regex(r"[1-9][0-9]{0,6}(\.[0-9]{2})?[KMGTP]n?", fullmatch=True)


@settings(derandomize=True, deadline=None)
@given(st.lists(times, max_size=3), st.sampled_from(["1-00:00", "0-04:00:00"]), st.floats(0.01, 1e7))
def test_sbatch_reads_a_time_as_it_is_meant(cells, with_days, bound):
    read = column([*cells, with_days])
    assert read.values.tolist() == list(map(sbatch_seconds, [*cells, with_days]))
    snapped = read.notation.snap(np.array([bound]), 1)
    assert bound <= snapped[0] == sbatch_seconds(read.notation.write(snapped)[0]) < bound + 60


@settings(derandomize=True, deadline=None)
@given(st.lists(sizes, min_size=1, max_size=3), st.floats(1, 2**51))
def test_sbatch_reads_a_size_as_it_is_meant(cells, bound):
    notation = column(cells).notation
    snapped = notation.snap(np.array([bound]), 1)
    (text,) = notation.write(snapped)
    assert bound <= snapped[0] == column([text]).values[0]
    assert sbatch_megabytes(text) == math.ceil(snapped[0] / M)


def test_forms_that_older_models_saved_and_odd_steps_are_written_for_sbatch():
    size = Notation("size", units=("K", "M"), decimals=2, bands=((K, 10.24), (M, M / 100)))
    assert size.write(np.array([3147.13 * M, 0.1 * G, 2 * G])).tolist() == ["3222662K", "104858K", "2048M"]
    time = Notation("duration", "h:mm", joint="-", digits=2, pair="h:mm")
    for notation in (time, replace(time, style="h:mm:ss", decimals=3)):
        assert notation.write(np.array([14_400, 86_400.5])).tolist() == ["04:00:00", "1-00:00:01"]


def test_days_and_hours_are_a_range_unless_something_tells():
    assert column(["2-12", "18-25", "3 days"]).kind == "text"
    assert values("Age|x / 2-12|1 / 18-25|2", "Age") == ["2-12", "18-25"]
    limits = values("JobID|Timelimit / 1|2-12 / 2|1-0 / 3|UNLIMITED", "Timelimit")
    assert [limit and limit.total_seconds() for limit in limits] == [216_000, 86_400, None]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
@pytest.mark.parametrize(
    "steps", [("102400", "5431296", "2001685504"), ("0", "5304K", "2001685504"), ("999", "1.50M", "1954771K")]
)
def test_a_job_gets_its_largest_step(steps, order):
    rows = [f"7.{step}|{steps[step]}|node{step}|{9 - step}|{steps[step]}|{9 + step}:00" for step in order]
    text = " / ".join(["JobID|MaxRSS|MaxRSSNode|MaxRSSTask|AveRSS|AveCPU", "7|||||", *rows])
    assert sheet(text).cells.rows() == [("7", steps[2], "node2", "7", steps[2], "11:00")]
    assert values(text, "MaxRSS") == [2001685504]


def test_memory_for_each_cpu_is_read_for_each_node():
    jobs = "1|100Mc|8|8|2 / 2|2Gn|4|4|1 / 3|1.50Gc|0|3|1 / 4|0n|1|1|1 / 5|16G|1|1|1"
    found = values(f"JobID|ReqMem|AllocCPUS|ReqCPUS|NNodes / {jobs}", "ReqMem")
    assert found == [400 * M, 2 * G, 4.5 * G, 0, 16 * G]
    with pytest.raises(CoverfitError, match=r"'100Mc' is memory for each CPU.*ReqCPUS"):
        values("JobID|ReqMem / 1|100Mc / 2|2Gn", "ReqMem")


@pytest.mark.parametrize(
    ("target", "write", "sbatch"),
    [
        ("MaxRSS", lambda value: f"{value * 2e9:.0f}", lambda text: sbatch_megabytes(text) * M / 2e9),
        ("MaxRSS", lambda value: f"{value * 1e3:.2f}M", lambda text: sbatch_megabytes(text) / 1e3),
        ("TotalCPU", lambda value: f"00:{value * 10:06.3f}", lambda text: sbatch_seconds(text) / 10),
    ],
)
def test_the_command_writes_what_sbatch_takes(run, target, write, sbatch):
    labels = np.random.default_rng(0).uniform(1, 2, 200)
    rows = [f"{job}|{job % 4}|{write(label)}" for job, label in enumerate(labels)]
    sheet(" / ".join([f"JobID|AllocCPUS|{target}", *rows]))
    run(f"fit sacct.txt -t {target} --features AllocCPUS --learner linear --calibration-size 50% -o model")
    asked = np.array(list(map(sbatch, bounds(run, "model"))))
    assert (asked >= labels).mean() > 0.85 and asked.max() < 2.2


def accounting(states, count=3000):
    """Run times that are exponential with a mean of an hour. Half of the jobs are seen at a random moment."""
    random = np.random.default_rng(0)
    needs, seen = random.exponential(3600, count) + 1, random.uniform(1, 10_000, count)
    rows = ["JobID|AllocCPUS|Elapsed|MaxRSS|State"]
    for job, need in enumerate(needs):
        state = "COMPLETED" if job % 2 or seen[job] > need else states[job // 2 % len(states)]
        state = "PENDING" if job % 10 == 9 else state
        took = int({"COMPLETED": need, "PENDING": 0}.get(state, seen[job]))
        memory = "" if state in ("RUNNING", "PENDING") else f"{random.integers(100, 999)}M"
        rows.append(f"{job}|{job % 3}|{took // 3600:02}:{took // 60 % 60:02}:{took % 60:02}|{memory}|{state}")
    return sheet(" / ".join(rows)).cells["State"]


@pytest.mark.parametrize("option", ["", "--censored State=TIMEOUT"])
def test_unfinished_jobs_are_cut_or_left_out(run, option):
    states = accounting(["RUNNING", "CANCELLED by 1000", "TIMEOUT", "OUT_OF_ME+", "FAILED", "NODE_FAIL"])
    cut, waiting = (~states.is_in(["COMPLETED", "PENDING"])).sum(), (states == "PENDING").sum()
    fit = f"fit sacct.txt --features AllocCPUS --learner linear --calibration-size cross {option} -o model"
    told = run(f"{fit} -t Elapsed").stderr
    assert f"cut short for {cut} unfinished" in told and f"missing for {waiting} unfinished" in told
    certificate = coverfit.load("model").certificate_
    assert (certificate.rows, certificate.censored) == (len(states) - waiting, cut)
    asked = np.array(list(map(sbatch_seconds, bounds(run, "model"))))
    assert len(asked) == len(states) and np.exp(-asked / 3600).mean() == pytest.approx(0.1, abs=0.02)
    assert f"cut short for {cut} unfinished" in run("check model sacct.txt").stderr
    run(f"{fit} -t MaxRSS")
    assert coverfit.load("model").certificate_.rows == (~states.is_in(["RUNNING", "PENDING"])).sum()


def test_a_state_says_nothing_of_other_targets(run):
    states = accounting(["RUNNING"], 100)
    assert "unfinished" not in run("fit sacct.txt -t AllocCPUS --learner linear -o model").stderr
    assert "State" in coverfit.load("model").encoder_.columns and "RUNNING" in states
    run("fit sacct.txt -t Elapsed --drop MaxRSS,JobID --cover 70% --learner linear -o model")
    assert coverfit.load("model").encoder_.columns == ("AllocCPUS",)


@pytest.mark.parametrize(("option", "least"), [("", 1), ("--round-to 15min", 900)])
def test_no_job_asks_for_0_which_is_no_limit(run, option, least):
    rows = [f"{job}|{job}|{max(job - 150, 0):02}:00:01" for job in range(200)]
    sheet(" / ".join(["JobID|AllocCPUS|Elapsed", *rows]))
    run(f"fit sacct.txt -t Elapsed --features AllocCPUS --cover 50% --learner linear {option} -o model")
    assert min(map(sbatch_seconds, bounds(run, "model"))) == least
