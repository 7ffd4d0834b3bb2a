"""Which of a host's GPUs belong to this process. Under Slurm or Open MPI, JAX by itself gives each process one."""

import re
from collections.abc import Mapping
from pathlib import Path

_ALL: list[int] = []  # JAX hides no GPU if it is given an empty list
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """The `local_device_ids` for `jax.distributed.initialize`. None leaves the choice to JAX."""
    if environment.get("JAX_LOCAL_DEVICE_IDS") or (place := _place_on_host(environment)) is None:
        return None
    rank, processes = place
    if processes == 1:
        return _ALL
    if not (gpus := _visible_gpus(environment)):
        return None
    on_host = int(environment.get("SLURM_GPUS_ON_NODE", gpus))
    if "SLURM_GPUS_PER_TASK" in environment or gpus < max(processes, on_host):
        return _ALL  # the launcher has shared them out already
    share = gpus // processes
    return list(range(rank * share, (rank + 1) * share))


def _place_on_host(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This process's number among those of its host, and how many those are. Open MPI may run inside a Slurm job."""
    if {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"} <= environment.keys():
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if {"SLURM_LOCALID", "SLURM_NODEID", "SLURM_STEP_TASKS_PER_NODE"} <= environment.keys():
        # "2(x3),1" is three hosts with two processes, and then one host with one.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_host = [int(processes) for processes, hosts in runs for _ in range(int(hosts or 1))]
        return int(environment["SLURM_LOCALID"]), by_host[int(environment["SLURM_NODEID"])]
    return None


def _visible_gpus(environment: Mapping[str, str]) -> int:
    """JAX cannot be asked: it must join the other hosts before it looks at any device."""
    for name in _VISIBLE:
        if name in environment:
            return len([gpu for gpu in environment[name].split(",") if gpu])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
