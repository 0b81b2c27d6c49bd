"""Call a function with an earlier release of coverfit, so that one run shows both."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

# It imports no benchmark, since those use names that the earlier release lacks.
_CALL = """
import pickle, sys, warnings
from coverfit import BoundRegressor, backtest
warnings.simplefilter("ignore")
expression, calls = pickle.load(sys.stdin.buffer)
pickle.dump([eval(expression, globals() | names) for names in calls], sys.stdout.buffer)
"""


def with_release(source: Path, expression: str, calls: list[dict[str, Any]]) -> list[Any]:
    """The value of `expression` for each set of names. `source` is the release's `src` folder."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    given = pickle.dumps((expression, calls))
    return pickle.loads(subprocess.check_output([sys.executable, "-c", _CALL], input=given, env=environment))
