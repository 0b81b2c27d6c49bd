"""One rank of the distributed tests: `python ranks.py JOB RANK SIZE FOLDER [ARGUMENTS]`."""

import os
import runpy
import signal
import sys
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from coverfit import BoundRegressor
from coverfit.nn import CoverLoss, CoverMetric, calibrate, each_row_once, processes
from coverfit.storage.records import to_record

ROWS = 203
GPU = torch.device("cuda", 0)


def counted_rows():
    """Rows in sorted order, with ties, so that no shard is like the whole."""
    torch.manual_seed(0)
    x = torch.randint(6, (ROWS, 1)).float()
    return nn.Linear(1, 1), x, (torch.randn(ROWS) * 4).round().sort().values, torch.randint(3, (ROWS,))


PROMISES = [
    {"cover": 0.9, "groups": 3},
    {"cover": 0.6, "confidence": 0.9, "side": "lower"},
    {"count": 77, "holds_on": "training"},
    {"cover": 0.5, "holds_on": "training", "groups": 3, "round_to": 0.5, "limits": (-1, None)},
]


def results(loader_of, device="cpu"):
    model, *columns = counted_rows()
    model.to(device)
    found = []
    for promise in PROMISES:
        bound = calibrate(model, loader_of(columns[: 2 + ("groups" in promise)]), **promise)
        found.append((bound.offset.tolist(), to_record(bound.certificate)))
    return found


def trained(shard, wrap=lambda model: model, device="cpu", run=lambda step: step):
    model, x, y, groups = (each.to(device) for each in counted_rows())
    wrapped, criterion = wrap(model), CoverLoss(nn.MSELoss(), 0.8, groups=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def step():
        optimizer.zero_grad()
        criterion(wrapped(x[shard]), y[shard], groups[shard]).backward()
        optimizer.step()

    repeated = run(step)
    for _ in range(300):
        repeated()
    return torch.cat([model.weight.ravel(), model.bias]).tolist(), criterion.running.statistics.tolist()


def validated(shard):
    _, x, y, groups = counted_rows()
    metric = CoverMetric(nn.MSELoss(), 0.8, groups=3)
    metric.update(x[shard], y[shard], groups[shard])
    return tuple(metric.compute())


def with_batch_norm(rank):
    """Each process has statistics of its own, and both count the same 100 rows."""
    linear, x, y, _ = counted_rows()
    model = nn.Sequential(nn.BatchNorm1d(1), linear)
    model(x + 10 * rank)
    bound = calibrate(model, [(x[:100], y[:100])])
    return bound.certificate.rows, bound(x).tolist()


def library(rank, size):
    def split_at(edge):
        shard = slice(edge) if rank == 0 else slice(edge, None)
        return lambda columns: DataLoader(TensorDataset(*(column[shard] for column in columns)), 32)

    def padded(columns):
        rows = TensorDataset(*columns)
        return DataLoader(rows, 32, sampler=DistributedSampler(rows), drop_last=True)

    loaders = {
        "unequal": split_at(20),
        "empty": split_at(0),
        "padded": padded,
        "unsharded": lambda each: [each],
    }
    found = {name: results(loader_of) for name, loader_of in loaders.items()}
    x = torch.arange(50.0)[:, None].numpy()
    if rank == 0:  # the other process would never answer
        assert BoundRegressor(learner="linear").fit(x, x[:, 0] % 7).certificate_.rows > 0
    found |= {"batch norm": with_batch_norm(rank), "validated": validated(slice(rank, None, size))}
    found["accelerated"] = accelerated(rank, size)
    return found | {"trained": trained(slice(100 * rank, 100 * rank + 100), DistributedDataParallel)}


class Stream(IterableDataset):
    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return zip(*self.columns, strict=True)


def counted_and_validated(prepare):
    """131 rows leave Accelerate a last round to pad in each of its modes, and 130 in most."""
    model, x, y, _ = counted_rows()
    found = []
    for rows, kind, drop_last in product((130, 131), (Stream, TensorDataset), (False, True)):
        loader = prepare(DataLoader(kind(x[:rows], y[:rows]), 64, drop_last=drop_last))
        bound, metric = calibrate(model, loader), CoverMetric(nn.MSELoss(), 0.8)
        for inputs, labels in each_row_once(loader):
            metric.update(inputs, labels)
        found += [bound.certificate.rows, bound.offset.item(), *metric.compute()]
    return found


def accelerated(rank, size):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    os.environ |= {"WORLD_SIZE": str(size), "RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
    assert PartialState(cpu=True).num_processes == size
    prepare = partial(prepare_data_loader, device=torch.device("cpu"), put_on_device=True)
    return [
        counted_and_validated(partial(prepare, dispatch_batches=dispatch, split_batches=split))
        for dispatch, split in product((False, True), repeat=2)
    ]


def lightning(rank, size):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lightning_bound.py"))
    checkpoint = Path(sys.argv[4]) / "area.ckpt"
    bound = example["train"](checkpoint, devices=size, accelerator="cpu", enable_progress_bar=False)
    images, areas = example["discs"](1001, seed=1).tensors
    return bound.certificate.rows, int((bound(images) >= areas).sum()), bound.offset.item()


def jobs(rank, size):
    return {job.__name__: job(rank, size) for job in (lightning, library)}


def captured(step):
    """`step` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def streamed(device):
    """The rows that a streamed fit covers, of 2,000 that it must cover 1,800 of."""
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    model = BoundRegressor(holds_on="training", device=device)
    model.fit_batches(lambda start, stop: [(x[start:stop, None], (x + noise)[start:stop])], len(x))
    return int((model.predict(x[:, None]) >= x + noise).sum())


def gpu_shared(rank, size):
    shard = slice(100 * rank, 100 * rank + 100)
    if rank == 0:  # on mini-batches; the other process would never answer an all-reduce
        x, y = np.random.default_rng(0).normal(size=(2, 800))
        BoundRegressor(solver="implicit", calibration_size=100, device=GPU).fit(x[:, None], y)
    return {
        "counted": results(lambda columns: [[column[rank::size] for column in columns]], GPU),
        "trained": trained(shard, DistributedDataParallel, GPU),
        "streamed": streamed(GPU),
    }


def gpu_nccl(rank, size):
    """One process skips every collective, so it is told of a peer that has no rows."""
    found = {"counted": results(lambda columns: [columns], GPU), "streamed": streamed(GPU)}
    with patch.object(processes, "size", lambda: 2):
        return found | {
            "sent": processes.from_first("weights"),
            "validated": validated(slice(None)),
            "trained": trained(slice(200), DistributedDataParallel, GPU),
            "replayed": trained(slice(200), device=GPU, run=captured),
        }


def command(rank, size, dies_at, *arguments):
    """The command line. The last rank is killed before step `dies_at`."""
    from coverfit.cli import app
    from coverfit.nn.implicit import ImplicitSolver

    step = ImplicitSolver.step

    def mortal_step(solver, batch):
        if rank == size - 1 and solver.done == int(dies_at):
            os.kill(os.getpid(), signal.SIGKILL)
        step(solver, batch)

    ImplicitSolver.step = mortal_step
    os.environ |= {"WORLD_SIZE": str(size), "RANK": str(rank)}
    app(list(arguments))


if __name__ == "__main__":
    job, rank, size, folder, *arguments = sys.argv[1:]
    backend = "nccl" if job == "gpu_nccl" else "gloo"
    distributed.init_process_group(backend, f"file://{folder}/store", rank=int(rank), world_size=int(size))
    try:
        torch.save(globals()[job](int(rank), int(size), *arguments), f"{folder}/{rank}.pt")
        status = 0
    except SystemExit as leaving:
        status = leaving.code or 0
    # Tearing the group and the interpreter down now and then aborts a rank whose work is done.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
