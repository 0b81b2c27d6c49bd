"""The `coverfit` command. Its modules import the heavy libraries late, so that `--help` is instant."""

import gc

import typer

from coverfit import __version__
from coverfit.cli.command import command
from coverfit.cli.fitting_commands import backtest, compare, fit
from coverfit.cli.forecast_command import forecast
from coverfit.cli.model_commands import check, export, predict, recalibrate, report, tradeoff, update

COMMANDS = (fit, predict, forecast, check, report, update, recalibrate, tradeoff, export, backtest, compare)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help starts faster, and never takes a user's [brackets] for markup
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for function in COMMANDS:
    app.command()(command(function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"coverfit {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
    ),
) -> None:
    """Fit bounds that cover a stated share of rows at the least loss.

    \b
    Example:
      coverfit fit flights.csv --target arr_delay --cover 90% -o delay.coverfit
      coverfit predict delay.coverfit flights_new.csv -o promises.csv
    """


def main() -> None:
    # PyTorch and SciPy load a million lasting objects. Searching them all for garbage, during the imports and
    # again at the exit, would take a third of a small fit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        # Typer would expand --test "parts/*.parquet" on Windows, and all but one part would then be DATA.
        app(prog_name="coverfit", windows_expand_args=False)
    finally:
        gc.freeze()
