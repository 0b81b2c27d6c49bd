import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks.py")


@pytest.fixture(scope="session")
def ranks():
    return runpy.run_path(str(RANKS))


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Run a job of ranks.py in processes that talk over loopback alone. Only a GPU's job sees the cards."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    def run(job, *arguments, size=2):
        folder = tmp_path_factory.mktemp("ranks")
        shared = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "NCCL_IB_DISABLE": "1"}
        shared |= {} if job.startswith("gpu") else {"CUDA_VISIBLE_DEVICES": ""}
        processes = [
            subprocess.Popen(
                [sys.executable, RANKS, job, str(rank), str(size), folder, *map(str, arguments)],
                env=os.environ | shared | {"LOCAL_RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(size)
        ]
        try:
            outputs = [
                process.communicate(timeout=90 if job.startswith("gpu") else 240)[0] for process in processes
            ]
        finally:
            for process in processes:
                process.kill()
        return folder, [process.returncode for process in processes], outputs

    return run
