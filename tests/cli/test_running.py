import os
import subprocess
import sys
import warnings

import pytest
import typer

import coverfit
from coverfit.cli import COMMANDS
from coverfit.cli.command import command
from coverfit.wording import setting


@pytest.mark.parametrize("name", ["", *(function.__name__ for function in COMMANDS)])
def test_each_help_has_an_example(run, name):
    assert f"  coverfit {name}" in run(f"{name} --help").stdout.partition("Example")[2]


def test_the_version(run):
    assert run("--version").stdout == f"coverfit {coverfit.__version__}\n"


def test_help_loads_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "coverfit", "fit", "--help"]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "polars", "torch", "sklearn", "matplotlib", "rich.console"}


def test_messages_are_plain_lines_that_name_options(capsys):
    def fail() -> None:
        warnings.warn("group '[red]\x1b[2J' is small", coverfit.CoverfitWarning, stacklevel=1)
        raise coverfit.CoverfitError(
            f"Column 'round_to': use {setting('side', 'both')}, or drop {setting('sample_weight')}."
        )

    with pytest.raises(typer.Exit) as stopped:
        command(fail)()
    assert stopped.value.exit_code == 2
    assert capsys.readouterr().err.splitlines() == [
        r"Warning: group '[red]\x1b[2J' is small",
        "Error: Column 'round_to': use --side both, or drop --weight.",
    ]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("fit round_to.csv -t days -o model", "There is no file round_to.csv."),
        ("backtest parcels.csv -t days --time sent --every often", "--every must be a length"),
        ("fit parcels.csv -t days --device abacus -o model", "--device 'abacus' cannot be used"),
        ("fit parcels.csv -t days --cover 99.9% -o model", "but there are 200."),
    ],
)
def test_messages_name_options_and_leave_file_names_alone(run, arguments, shown):
    assert shown in run(arguments, 2).stderr


def test_compare_refuses_to_test_on_its_own_rows(run):
    assert "must be different files" in run("compare parcels.csv -t days --test parcels.csv", 2).stderr


def test_a_closed_pipe_is_quiet():
    script = """
import typer
from coverfit.cli.command import command, show
typer.run(command(lambda: show("result")))
"""
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
