"""Run the loss benchmark: `python -m benchmarks.losses --data FOLDER`.

Results are appended to a JSON-lines file, and a run skips what the file already holds.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from benchmarks.methods import METHODS, methods_for, warm_up
from benchmarks.protocol import RESULTS, SETS, Split, read_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet, label last")
    parser.add_argument("--sets", nargs="+", default=SETS, metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="METHOD")
    parser.add_argument("--skip", nargs="+", choices=METHODS, default=[], metavar="METHOD")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.epilog = f"Methods: {', '.join(METHODS)}."
    arguments = parser.parse_args()

    done = read_results(arguments.results)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    warm_up()
    for seed in arguments.seeds:
        for name in arguments.sets:
            split = Split(arguments.data, name, seed)
            for method in arguments.methods:
                applies = method not in arguments.skip and method in methods_for(name)
                if applies and (name, seed) not in done.get(method, {}):
                    record = {"method": method, "set": name, "seed": seed} | METHODS[method](split)
                    with arguments.results.open("a") as file:
                        print(json.dumps(record), file=file)
                    print(f"seed {seed}  {name:20} {method:20} {record['seconds']:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
