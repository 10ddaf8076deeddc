"""Runs a function on real processes that share a process group."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.overhead import remove_overhead

# The server imports these once, so that a launch costs a fork and not four seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["torch", "torch._dynamo", "lightning.pytorch", "pytorch_lightning", "sklearn.metrics", "pytest"]
)


def run_ranks(function, world_size, *args, timeout=120, backend="gloo", nodes=1):
    """Each rank's `function(*args)`, in rank order. `function` must be importable and its result picklable.

    A `Trainer(strategy="ddp")` or `Fabric` made in it joins the same group. An exception on any rank, or a
    rank that is still running after `timeout` seconds, fails the test.
    """
    with tempfile.TemporaryDirectory() as folder:
        # Plain pickle: multiprocessing's own would move tensors to shared memory.
        job = pickle.dumps((function, args))
        processes = [
            PROCESSES.Process(target=_run, args=(job, rank, world_size, nodes, backend, timeout, folder))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _wait(processes, time.monotonic() + timeout)
            states = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        errors = [f"rank {path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        assert states == [0] * world_size, f"exit codes (None: still running after {timeout} s): {states}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world_size)]


def once(launch):
    """`functools.cache` that also remembers a failure, so that tests do not repeat a failed launch."""
    outcomes = {}

    def shared(*args):
        if args not in outcomes:
            try:
                outcomes[args] = launch(*args)
            except AssertionError as failure:
                outcomes[args] = failure
        if isinstance(outcomes[args], AssertionError):
            raise outcomes[args]
        return outcomes[args]

    return shared


def _wait(processes, deadline):
    while running := [process for process in processes if process.is_alive()]:
        if time.monotonic() > deadline or any(process.exitcode for process in processes):
            return
        wait([process.sentinel for process in running], timeout=1)


def _run(job, rank, world_size, nodes, backend, timeout, folder):
    node, local_rank = divmod(rank, world_size // nodes)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(node), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    remove_overhead()
    try:
        if backend == "nccl":
            torch.cuda.set_device(local_rank)
        store = dist.FileStore(f"{folder}/store", world_size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
        )
        function, args = pickle.loads(job)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        # A rank that leaves early would cut the connections that the others still use.
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        raise SystemExit(1) from None
