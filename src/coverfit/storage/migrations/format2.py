"""The state of a format 2 file as that of format 3.

Format 2 held bare fields, and none of the constants that its bounds depend on. They stand here as they were.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

State = dict[str, Any]

_CORRECTION_TUNING = {
    "half_lives": [2, 2, 1 / 2, 1 / 8, 1 / 32, 1 / 128, 2, 1 / 2, 1 / 8],
    "trends": [0, 0, 0, 0, 0, 0, 1, 1, 1],
    "penalties": [0.5, 1.0, 0.02],
    "fading": 4.0,
    "sharpness": [4.0, 30.0],
    "rows_per_sharpness": 10.0,
    "scale_half_lives": [1 / 2, 1 / 8],
    "scale_depths": [2],
    "scale_doubt": 4.0,
    "scale_range": [0.1, 100.0],
    "least_slope": -0.9,
    "longest_trend": 2.0,
}
_SMOOTHER_TUNING = {
    "level_speeds": [0.8, 0.4, 0.15, 0.04, 0.005, 0.9, 0.6, 0.2],
    "trend_speeds": [0, 0, 0, 0, 0, 0.3, 0.08, 0.04],
    "trend_prior": 4.0,
    "multiplicative": [[0.03, 6.0], [0.15, 0.7], [0.45, 0.1]],
    "additive": [[0.2, 0.1]],
    "long_season": 40,
    "kernel_speed": 0.15,
    "kernel_parts": 13,
    "least_factor": 0.02,
    "most_effect": 5.0,
    "slow": 0.025,
    "fast": 0.15,
    "most_squared_error": 100.0,
    "periods_per_sharpness": 3.0,
    "most_sharpness": 20.0,
    "sharpness_decay": 0.25,
    "trial": 24,
    "trial_start": 0.1,
    "size_periods": [8, 28],
    "sparsest": 20.0,
    "error_blend": [0.7, 0.3],
    "error_power": 1.5,
    "error_factor": 1.1,
    "noise_prior": 2.0,
    "noise_prior_decay": 4.0,
    "step_prior": 3.0,
    "error_growth": [0.5, 0.75],
    "speed_blend": [0.7, 0.3],
    "sparse_error": 0.2,
    "steadiness": [1 / 3, 9.0],
    "longest_silence": 8,
    "oldest": 40,
    "wild": 20,
    "fewest_seen": 8,
    "lumpiness": 0.0,
    "most_error": np.inf,
    "errors_from": 0,
    "peak_part": 0.0,
    "clipped_seasons": [],
    "least_cut": 0.0,
    "looks_back": False,
}
_LAGS = {"bands": [2.0**power for power in range(-7, 1)], "tolerance": 1.25}
# The parts of findings that named a row's label or its series.
_NAMED_ROWS = re.compile(
    r"(?<=^Wild labels).*(?=\. They are counted)|(?<=times all earlier ones),.*(?=\.$)", re.S
)


def migrated(state: State) -> State:
    model = _forecaster(state["forecaster"]) if "forecaster" in state else _model(state["model"])
    return _as(
        "file", state, model=model, certificate=certificate(state["certificate"]), own=_own(state.get("own"))
    )


def certificate(state: State) -> State:
    return _as(
        "certificate",
        state,
        promise=_promise(state["promise"]),
        tallies=[_as("tally", each) for each in state["tallies"]],
        found=[_as("note", {"text": _NAMED_ROWS.sub("", text)}) for text in state.get("findings", ())],
    )


def encoder(state: State) -> State:
    return _as("encoder", {"fitted": [_as("column", each) for each in state["fitted"]]})


def _as(name: str, state: State | None, /, **changes: Any) -> Any:
    """`state` as the record of that name. Keys that the record does not have are passed over."""
    return None if state is None else state | changes | {"record": name}


def _link(state: State) -> State:
    kind = "asinh" if state.get("knee") else "log" if state["logarithmic"] else "identity"
    return _as("link", {"kind": kind, "scale": state.get("knee") or 1.0})


def _promise(state: State, listed: Any = None, allowance: float | None = None) -> State:
    link, step = _link(state), state["round_to"]
    if allowance is None:
        allowance = step if step and link["kind"] != "identity" and not state["inward"] else 0.0
    grid = _as("grid", state, step=step, notation=_as("notation", state.get("notation")), allowance=allowance)
    return _as("promise", state, grid=grid, link=link, listed=listed)


def _predictor(state: State) -> State:
    return _as("predictor", {"encoder": encoder(state["encoder"]), "graph": _as("graph", state["graph"])})


def _model(state: State) -> State:
    offsets, subject = _as("offsets", state["offsets"]), state.get("together", ())
    adjustments = [
        _as("trend", state["predictor"].get("trend"), most_doublings=5),
        _gaps(state.get("gaps")),
        state.get("newcomers") and _newcomers(state["newcomers"], subject, offsets),
        _as("drift", state.get("drift")),
        state["history"] and _history(state["history"], state["time"]),
    ]
    return _as(
        "model",
        state,
        promise=_promise(state["promise"], state["listed_shares"]),
        predictor=_predictor(state["predictor"]),
        groups=_as("groups", state["groups"]),
        offsets=offsets,
        roles=_as("roles", state, columns=state.get("inputs", ()), subject=subject),
        adjustments=list(filter(None, adjustments)),
    )


def _gaps(state: State | None) -> State | None:
    """They had no stretch. This one only lets `diagnose` name the rows that get room."""
    if state is None:
        return None
    count = len(state["columns"])
    rooms = {
        key: np.column_stack([state[key], 0.1 * (state[key] > 0).any(1)]) for key in ("alone", "among_others")
    }
    return _as("gaps", state | rooms, codes=[0] * count, usual=np.zeros(count), surprises=np.ones(count))


def _newcomers(state: State, columns: list[str], usual_offsets: State) -> State:
    parts = {"known": "known subjects", "offsets": "offsets", "graph": "graph"}
    records = {key: _as(name, state[key]) for key, name in parts.items()} | {"gaps": _gaps(state["gaps"])}
    return _as("newcomers", records, columns=columns, usual_offsets=usual_offsets, too_few=state["refused"])


def _history(state: State, column: str) -> State:
    return _as(
        "history",
        state,
        column=column,
        current=_snapshot(state["current"]),
        past=list(map(_snapshot, state.get("past", ()))),
        ledger=_as("ledger", state["ledger"]),
        dependence=_as("dependence", state, persistent=state.get("spells", ())),
    )


def _snapshot(state: State) -> State:
    correction, tracker = state["correction"], state["tracker"]
    cells = [
        _as("levels", each, integral=each["debt"], effective_rows=each["support"])
        for each in tracker["cells"]
    ]
    frame, tuning = _as("correction frame", correction), _as("correction tuning", _CORRECTION_TUNING)
    correction = correction and correction | {"scale_losses": np.zeros((len(correction["losses"]), 3))}
    return _as(
        "snapshot",
        state,
        tracker=_as("tracker", tracker, cells=cells),
        correction=_as("correction", correction, frame=frame, tuning=tuning),
        lags=_as("lag margins", _LAGS, amounts=state["lag_margins"], usual=state.get("usual_lag", 0.0)),
    )


def _own(state: State | None) -> State | None:
    if state is None:
        return None
    if state["kind"] == "sparse":
        scale = state["line"]["scale"]
        return state | {
            "line": _as("sparse line", state["line"], scale=_as("label scale", scale, link=_link(scale)))
        }
    state = state | {"scaler": _as("scaler", state["scaler"])}
    if samples := state.get("samples"):
        columns = [_as("made-up column", each) for each in samples["columns"]]
        state["samples"] = _as("made-up rows", samples, columns=columns)
    return state


def _forecaster(state: State) -> State:
    """It was a model of its own kind. Now it is a model over the columns that `series.examples` adds."""
    examples, step = state["examples"], state["promise"]["round_to"]
    reading, by = examples["reading"], ["step", "step and kind"]
    horizon, ahead = reading["horizon"], reading["ahead"]
    promise = _promise(
        state["promise"], state["listed_shares"], max(step - state["whole"], 0) if step else 0.0
    )
    none = np.zeros(0, np.int64)
    ledger: State = {"times": np.zeros(0), "counts": none, "updates": none, "ids": none.astype(np.uint64)}
    ledger |= {
        "digests": np.zeros((0, 4)),
        "closed": state["closed"],
        "crowded": True,
        "rows": state["outcomes"],
    }
    current = {
        "tracker": state["tracker"],
        "correction": None,
        "lag_margins": np.zeros((0, 0)),
        "ties": state["ties"],
    }
    history = {
        "current": current,
        "ledger": ledger,
        "clustering": np.ones((1, 1)),
        "days": state["days"],
        "longest_ties": 28,
    }
    margins = {"column": "values so far", "edges": [1, 2, 4, 8, 16], "amounts": state["margins"]}
    names = [list(map(str, range(1, horizon + 1))), list(map(str, range(2 * horizon)))]
    model = {
        "promise": promise | {"by": by, "winsorized": [-0.25, 10.0]},
        "shares": promise["shares"],
        "predictor": _predictor(state["predictor"]),
        "groups": _as("groups", {"by": by, "names": names}),
        "offsets": _as("offsets", {"tables": _offsets(state["tracker"])}),
        "label_spread": 1.0,
        "roles": _as("roles", {"target": state["target"], "scales": ["link centre", "link scale"]}),
        "adjustments": [_as("margins", margins), _history(history, "period")],
    }
    reading = _as(
        "reading",
        reading,
        frequency=_as("frequency", reading["frequency"]),
        notation=_as("notation", reading["notation"]),
        ahead=ahead and _as("ahead", ahead, encoder=encoder(ahead["encoder"])),
    )
    examples = _as(
        "examples",
        examples,
        reading=reading,
        smoother=_as("smoother", examples["smoother"], tuning=_as("smoother tuning", _SMOOTHER_TUNING)),
        mostly_zeros=0.5,
        peak=np.inf,
    )
    return _as("forecaster", state, model=_as("model", model), examples=examples)


def _offsets(tracker: State) -> list[np.ndarray]:
    """A group without a promise of its own has the offset of its column's pool, or of all rows if larger."""
    every = np.stack([cells["offset"] for cells in tracker["cells"]], 1)
    tables = np.split(every, np.cumsum([len(own) + 1 for own in tracker["own"]]))
    return [
        np.where(np.r_[own, False][:, None], table, np.maximum(table[-1], every[-1]))
        for own, table in zip(tracker["own"], tables, strict=False)
    ]
