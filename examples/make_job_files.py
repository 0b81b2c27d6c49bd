"""Simulate the Slurm and Nextflow files in examples/data. Run it from the repository's root."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

FOLDER = Path("examples/data")
random = np.random.default_rng(0)
# For each program: seconds and megabytes at one CPU and one node, and the time limit that its users ask for.
PROGRAMS = {
    "align": (9_000, 2_600, "12:00:00"),
    "assemble": (260_000, 14_000, "2-00:00:00"),
    "plot": (200, 180, "00:30:00"),
    "simulate": (70_000, 900, "1-00:00:00"),
}
# For each process: seconds and megabytes for a gigabyte of input.
PROCESSES = {"FASTQC": (9, 60), "TRIM": (45, 150), "ALIGN": (700, 1_400), "INDEX": (0.3, 4)}


def slurm_time(seconds: float) -> str:
    days, rest = divmod(round(seconds), 86_400)
    return f"{days}-" * (days > 0) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def nextflow_time(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{round(seconds, 1):g}s"
    whole = round(seconds)
    parts = ((whole // 3600, "h"), (whole // 60 % 60, "m"), (whole % 60, "s"))
    return " ".join(f"{number}{unit}" for number, unit in parts if number)


def nextflow_size(megabytes: float) -> str:
    return f"{round(megabytes / 1024, 1):g} GB" if megabytes >= 1024 else f"{round(megabytes, 1):g} MB"


def jobs(count: int) -> tuple[list[str], list[str]]:
    """The accounting file, and the queue."""
    done = ["JobID|JobName|Submit|AllocCPUS|ReqMem|Timelimit|Elapsed|MaxRSS|State"]
    waiting = ["JobID|JobName|AllocCPUS|ReqMem"]
    for number in range(count + 4):
        name = list(PROGRAMS)[number % 4] if number >= count else random.choice(list(PROGRAMS))
        (work, memory, limit), cpus = PROGRAMS[name], int(random.choice([2, 4, 8, 16]))
        seconds = work / cpus**0.8 * random.lognormal(0, 0.3)
        kilobytes = round(1024 * memory * cpus**0.3 * random.lognormal(0, 0.2))
        asked = "64G" if name == "assemble" else random.choice(["8000M", "16G", "32G"])
        job, when = 81_000 + number, (datetime(2025, 3, 3) + timedelta(minutes=97 * number)).isoformat()
        if number >= count:
            waiting.append(f"{job}|{name}|{cpus}|{asked}")
            continue
        allowed = {"align": 43_200, "assemble": 172_800, "plot": 1_800, "simulate": 86_400}[name]
        state, elapsed = "TIMEOUT" if seconds > allowed else "COMPLETED", slurm_time(min(seconds, allowed))
        done.append(f"{job}|{name}|{when}|{cpus}|{asked}|{limit}|{elapsed}||{state}")
        ending = "CANCELLED" if seconds > allowed else state
        done.append(f"{job}.batch|batch|{when}|{cpus}|||{elapsed}|{kilobytes}K|{ending}")
        done.append(f"{job}.extern|extern|{when}|{cpus}|||{elapsed}|0|COMPLETED")
    return done, waiting


def tasks(count: int) -> list[str]:
    lines = ["task_id\tprocess\tstatus\tcpus\trchar\trealtime\tpeak_rss"]
    for number in range(1, count + 1):
        name, gigabytes = random.choice(list(PROCESSES)), random.lognormal(0.5, 0.6)
        seconds, megabytes = np.array(PROCESSES[name]) * gigabytes ** np.array([1, 0.5])
        cells = (
            nextflow_size(1024 * gigabytes),
            nextflow_time(seconds * random.lognormal(0, 0.2)),
            nextflow_size(megabytes * random.lognormal(0, 0.15)),
        )
        lines.append("\t".join([str(number), name, "COMPLETED", "8" if name == "ALIGN" else "2", *cells]))
    return lines


if __name__ == "__main__":
    for name, lines in zip(("sacct.txt", "queue.txt", "trace.txt"), (*jobs(300), tasks(300)), strict=True):
        (FOLDER / name).write_text("\n".join(lines) + "\n")
