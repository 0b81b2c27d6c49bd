"""The state of a format 1 file as that of format 2. Format 1 held each learner's parameters, and no graph."""

from __future__ import annotations

import zlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from coverfit.adjustments.ledger import Ledger
from coverfit.graphs.formulas.forest import Forest
from coverfit.graphs.formulas.networks import Distribution, Network, Policy
from coverfit.graphs.formulas.predictions import (
    Centres,
    Join,
    Linear,
    PlainNetwork,
    Ridge,
    Stack,
    Trees,
    passing_on,
    traced,
)
from coverfit.graphs.formulas.scalers import LabelScale, Scaler
from coverfit.graphs.graph import Formula, Graph
from coverfit.promise.findings import RegressorSetAside
from coverfit.promise.grid import NO_LIMITS
from coverfit.promise.link import IDENTITY, LOG
from coverfit.storage.migrations import format2
from coverfit.storage.records import from_record
from coverfit.tables.encoding import UTC_YEAR, Encoder, Features, FittedColumn

_PROBE_ROWS = 16
_TALLY_FIELDS = (
    "share",
    "column",
    "group",
    "rows",
    "required",
    "covered",
    "pooled",
    "tied",
    "by_limit",
    "weight_covered",
)
_LEVEL_FIELDS = (
    "offset",
    "level",
    "debt",
    "distance",
    "run",
    "run_variance",
    "surprise",
    "support",
    "calibrated",
)

State = dict[str, Any]


def migrated(state: State) -> State:
    model, cover = state["model"], state["parameters"]["cover"]
    predictor, history = model["predictor"], model["history"]
    encoder = {"fitted": list(map(_column, predictor["encoder"]["columns"]))}
    graph, own = _graph(predictor, from_record(format2.encoder(encoder)))
    if history is not None:
        cells = [dict(zip(_LEVEL_FIELDS, arrays, strict=True)) for arrays in history["tracker"]["cells"]]
        # Its hashes of rows could be undone, so only the number of outcomes at each time goes on.
        old = history["ledger"]
        times, counts = np.unique(old["times"], return_counts=True)
        ledger = replace(
            Ledger.start(np.r_[old["times"], old["closed"]]),
            closed=old["closed"],
            times=times,
            counts=counts,
            updates=np.ones_like(counts),
            rows=old["rows"],
            last=1,
        )
        current = {
            "tracker": history["tracker"] | {"cells": cells},
            "correction": None,
            "lag_margins": np.zeros((0, 0)),
            "update": 1,
        }
        history = {"current": current, "ledger": asdict(ledger), "clustering": history["clustering"]}
    counts_made = certificate(state["certificate"])
    if predictor["base"] is not None and own is None:
        counts_made["findings"] = [str(RegressorSetAside())]
    return {
        "model": {
            "promise": _promise(model["promise"]),
            "shares": model["shares"],
            "predictor": {"encoder": encoder, "graph": {"packed": graph.packed}},
            "groups": model["groups"],
            "offsets": {"tables": model["offsets"]},
            "label_spread": predictor["scale"]["spread"],
            "listed_shares": cover if isinstance(cover, list) else None,
            "time": counts_made["time"],
            "history": history,
            "target": state["target"],
            "named": state["named"],
        },
        "certificate": counts_made,
        "parameters": state["parameters"],
        "own": own,
        "layout": state["layout"],
    }


def certificate(state: State) -> State:
    """A certificate of format 1 or 2, as one of format 2."""
    tallies = [
        each if isinstance(each, dict) else dict(zip(_TALLY_FIELDS, each, strict=True))
        for each in state["tallies"]
    ]
    return state | {"promise": _promise(state["promise"]), "tallies": tallies}


def _promise(state: State) -> State:
    limits = [
        open_end if end is None else end for end, open_end in zip(state["limits"], NO_LIMITS, strict=True)
    ]
    return {"inward": state["logarithmic"] and state["round_to"] is not None} | state | {"limits": limits}


def _column(state: State) -> State:
    if state["zone"] in (None, "UTC"):
        return state
    return state | {"parts": [UTC_YEAR if part == "year" else part for part in state["parts"]]}


def _graph(predictor: State, encoder: Encoder) -> tuple[Graph, State | None]:
    """The graph, and the state of the user's own learner if the graph reads it."""
    given, base = predictor["scale"], predictor["base"]
    scale = LabelScale(given["centre"], given["spread"], LOG if given["logarithmic"] else IDENTITY)
    kind, state = predictor["shape"]["kind"], predictor["shape"]["state"]
    like = Features(
        np.empty((0, len(encoder.number_names))),
        np.empty((0, len(encoder.categorical))),
        encoder.cardinalities,
    )
    if kind == "module":
        own = {name: state[name] for name in ("cardinalities", "shape", "weights", "probe")}
        return passing_on(scale, like, tuple(state["shape"])), own | {
            "kind": "module",
            "scaler": asdict(_standard(state["standard"])),
        }
    if base is None or not state.get("uses_base", True):
        return traced(_formula(kind, state), scale, like), None
    return traced(_formula(kind, state), scale, like, with_base=True), _regressor(base, encoder)


def _formula(kind: str, state: State) -> Formula:
    if kind == "linear":
        return Linear(
            replace(_standard(state["standard"]), flagged=state["flagged"]), state["slopes"], state["levels"]
        )
    if kind == "plain network":
        return PlainNetwork(_network(state), state["ends"])
    if kind == "trees":
        forests: State = {name: state[name] and _forest(state[name]) for name in ("log_spreads", "scores")}
        forests["centres"] = _centres(state["centres"])
        return Trees(**state | forests)
    policy = Policy(
        _network(state["policy"]),
        *(state["policy"][name] for name in ("usual", "floors", "signs", "grouped")),
    )
    if kind == "network":
        return Stack(_distribution(state["distribution"]), policy)
    ridge = Ridge(_scaler(state["ridge"]), state["ridge"]["coefficients"])
    join = Join(
        _centres(state["trees"]), ridge, _distribution(state["join"]), state["blend"], state["ordered"]
    )
    return Stack(_distribution(state["network"]), policy, join)


def _standard(state: State) -> Scaler:
    return _scaler({"centres": state["means"], "spreads": state["spreads"]})


def _scaler(state: State) -> Scaler:
    spreads = np.where(state["spreads"] > 0, state["spreads"], np.inf)
    return Scaler(state["centres"], spreads, state.get("flagged", np.zeros(0, np.int64)))


def _network(state: State) -> Network:
    return Network.of(_scaler(state["inputs"]), state["body"]["parameters"])


def _distribution(state: State) -> Distribution:
    return Distribution(_network(state).only(state["kept"]), state["unit"])


def _forest(state: State) -> Forest:
    return Forest([zlib.decompress(packed.tobytes()).decode() for packed in state["texts"]])


def _centres(state: State) -> Centres:
    return Centres(_forest(state["forest"]), state["median"], state["scale"])


def _regressor(base: State, encoder: Encoder) -> State:
    """Format 1 kept the predictions for made-up rows, and made the rows anew from the encoder."""
    places = np.sin(np.arange(len(encoder.fitted) * _PROBE_ROWS).reshape(-1, _PROBE_ROWS) ** 2) * 0.45 + 0.5
    categorical = base["form"].get("categorical") or [False] * len(places)
    columns = [
        {"name": column.name, "zone": column.zone, "dtype": "category" if chosen else None}
        | _made_up(column, place)
        for column, place, chosen in zip(encoder.fitted, places, categorical, strict=True)
    ]
    return {
        "kind": "regressor",
        "name": base["name"],
        "columns": base["columns"],
        "scaler": base["standard"] and asdict(_standard(base["standard"])),
        "samples": {"library": base["form"]["library"], "columns": columns},
        "predictions": base["probe"],
        "digest": None,
    }


def _made_up(column: FittedColumn, places: np.ndarray) -> State:
    if column.values:
        return {
            "kind": "text",
            "values": [column.values[int(place * len(column.values))] for place in places],
        }
    if column.kind == "date":
        return {"kind": "date", "values": (places * 2e15).astype(np.int64).tolist()}
    if column.extremes:
        return {"kind": "number", "values": np.interp(places, (0, 1), column.extremes).tolist()}
    if column.kind == "boolean":
        return {"kind": "boolean", "values": (places > 0.5).tolist()}
    return {"kind": "empty", "values": [None] * _PROBE_ROWS}
