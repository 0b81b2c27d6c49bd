"""Figures on Matplotlib axes, and the self-contained HTML pages made of them."""

from coverfit.report.comparison_page import write_comparison
from coverfit.report.comparison_plots import plot_costs, plot_methods
from coverfit.report.coverage_plots import plot_groups, plot_periods, plot_shares, plot_slices
from coverfit.report.forecast_page import write_forecast
from coverfit.report.outcome_plots import plot_bounds, plot_misses
from coverfit.report.report_page import write_report
from coverfit.report.tradeoff import plot_tradeoff

__all__ = [
    "plot_bounds",
    "plot_costs",
    "plot_groups",
    "plot_methods",
    "plot_misses",
    "plot_periods",
    "plot_shares",
    "plot_slices",
    "plot_tradeoff",
    "write_comparison",
    "write_forecast",
    "write_report",
]
