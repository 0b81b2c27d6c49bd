"""Time, peak memory and the exact count of a streaming fit, on generated and sorted Parquet files.

Usage: python -m benchmarks.scale --rows 5000000 50000000 [--processes 1 2]

Each process has one thread and may allocate 2 GB. Several are started with torchrun, on loopback.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.protocol import Part, loss_at_equal_coverage
from coverfit import BoundRegressor

ROWS_PER_FILE = 1_000_000
COVER = 0.9
MEMORY_CAP = 2 * 10**9


def generate(folder: Path, rows: int) -> None:
    """Four numbers and a category. The files are sorted by `load`, which drives the label and its noise."""
    for start in range(0, rows, ROWS_PER_FILE):
        size, random = min(ROWS_PER_FILE, rows - start), np.random.default_rng(start)
        load, others = (start + np.arange(size)) / rows, random.random((3, size), np.float32)
        region = random.integers(8, size=size)
        label = (
            5 * load
            + np.sin(6 * others[0])
            + region / 4
            + (0.2 + load * others[1]) * random.normal(size=size)
        )
        columns = {"load": load, **{f"x{index}": values for index, values in enumerate(others)}}
        frame = pl.DataFrame(columns | {"region": pl.Series(list("abcdefgh")).gather(region), "label": label})
        frame.write_parquet(folder / f"{start:012}.parquet")


def run(processes: int, *arguments: object) -> tuple[float, float, float, str]:
    """The seconds, the processor seconds, the largest process's peak memory in GB, and the output."""
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(launcher if processes > 1 else []), "-m", "coverfit", *map(str, arguments)]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    start = time.perf_counter()
    process = subprocess.Popen(
        command,
        env=os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, output


def against_memory(path: Path) -> float:
    """The default's squared loss at equal coverage on a tenth of the rows: streamed, over that in memory."""
    rows = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=0)
    given, test = Part(rows[:, :-1], rows[:, -1].cast(pl.Float64).to_numpy()).cut(0.1)

    def read(start: int, stop: int) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        for first in range(start, stop, 50_000):
            part = given[first : min(first + 50_000, stop)]
            yield part.frame, part.labels

    models = (
        BoundRegressor().fit_batches(read, len(given.labels)),
        BoundRegressor().fit(given.frame, given.labels),
    )
    streamed, whole = (
        loss_at_equal_coverage(each.predict(test.frame), test.labels, "squared") for each in models
    )
    return streamed / whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000])
    parser.add_argument("--processes", type=int, nargs="+", default=[1])
    parser.add_argument("--holds-on", default="training", choices=["training", "new"])
    parser.add_argument("--recount", action="store_true", help="count again from `coverfit predict`")
    parser.add_argument("--against-memory", type=Path, metavar="FILE", help="a Parquet file, label last")
    options = parser.parse_args()
    if options.against_memory:
        print(f"Squared loss, streamed to in memory: {against_memory(options.against_memory):.3f}")
        return
    Path("out").mkdir(exist_ok=True)
    for rows in options.rows:
        with tempfile.TemporaryDirectory(dir="out") as name:
            parts, model, bounds = (Path(name, each) for each in ("parts", "model", "bounds.parquet"))
            parts.mkdir()
            generate(parts, rows)
            fit = ["fit", parts, "--target=label", f"--cover={COVER}", "-o", model]
            for processes in options.processes:
                seconds, processor, memory, output = run(processes, *fit, "--holds-on", options.holds_on)
                print(
                    f"{rows:,} rows, {processes} process(es): {seconds:.0f} s ({processor:.0f} s of "
                    f"processor time), {rows / seconds:,.0f} rows/s, peak {memory:.2f} GB\n{output}",
                    flush=True,
                )
            if options.recount:
                seconds, _, memory, _ = run(1, "predict", model, parts, "-o", bounds)
                covered = pl.scan_parquet(bounds).select((pl.col("bound") >= pl.col("label")).sum())
                count = covered.collect(engine="streaming").item()
                print(f"predict: {seconds:.0f} s, peak {memory:.2f} GB, {count:,} rows covered", flush=True)


if __name__ == "__main__":
    main()
