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
    """Run a job of ranks.py in two processes that talk over loopback alone."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    def run(job, *arguments):
        folder = tmp_path_factory.mktemp("ranks")
        processes = [
            subprocess.Popen(
                [sys.executable, RANKS, job, str(rank), "2", folder, *map(str, arguments)],
                env=os.environ
                | {"GLOO_SOCKET_IFNAME": loopback, "LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(2)
        ]
        try:
            outputs = [process.communicate(timeout=240)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        return folder, [process.returncode for process in processes], outputs

    return run
