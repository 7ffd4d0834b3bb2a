"""The options that say where a command runs: in how much memory, and on which hosts, whose cluster it then joins."""

import argparse
import atexit
import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxbil.errors import ConfigError, JaxbilError

_log = logging.getLogger(__name__)

_ANALYSIS_BUDGET = "the most to use of each device, such as 12GB; a large model is split over the devices"
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_MOST_PROCESSES = 100_000
_PATIENCE = 7 * 24 * 3600  # seconds. A host that dies is noticed by its heartbeat, long before

_ALL_GPUS: list[int] = []  # JAX hides no GPU if it is given an empty list
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def add_resource_options(parser: argparse.ArgumentParser, budget_help: str = _ANALYSIS_BUDGET) -> None:
    parser.add_argument("--memory-budget", type=_size, metavar="SIZE", help=budget_help)
    add_options(parser)


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([kmgt]i?|)b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write bytes, or a size such as 500MB or 2GiB.")
    return float(match[1]) * _UNITS[match[2]]


def add_options(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group(
        "several hosts",
        "Start the same command on each. The one that holds the run folder, or else the first, writes it.",
    )
    hosts.add_argument("--distributed", action="store_true", help="detect the cluster, as under Slurm or on a TPU pod")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or give the first host's address,")
    hosts.add_argument("--processes", type=int, metavar="N", help="the number of processes,")
    hosts.add_argument("--process-id", type=int, metavar="I", help="and this one's number, from 0")


@contextlib.contextmanager
def joined(options: argparse.Namespace) -> Iterator[None]:
    """Run the block together with the other hosts, if the options name any."""
    import jax

    _join(options)
    try:
        yield
    except BaseException as error:
        if jax.distributed.is_initialized():
            # JAX would wait at the exit for hosts that are waiting for this one. Gone, it stops them too.
            atexit.register(os._exit, 2)
            if "Gloo" in str(error):  # the library through which CPU hosts talk
                raise JaxbilError(
                    "Another host has stopped, or cannot be reached. Its output says why. Start all again to resume."
                ) from error
        raise


def _join(options: argparse.Namespace) -> None:
    import jax

    given = (options.coordinator, options.processes, options.process_id)
    if not options.distributed and given == (None,) * 3:
        return
    if not options.distributed and None in given:
        raise ConfigError("Give --coordinator, --processes and --process-id together, or --distributed to detect them.")
    if options.coordinator is not None and not _is_address(options.coordinator):
        raise ConfigError(f"--coordinator must be HOST:PORT, such as first-host:1234; got {options.coordinator!r}.")
    if None not in given[1:] and not 0 <= options.process_id < options.processes <= _MOST_PROCESSES:
        raise ConfigError(f"Give --processes from 1 to {_MOST_PROCESSES:,}, and a --process-id from 0 to one below it.")
    _log.info("Waiting up to five minutes for all hosts to join.")
    jax.config.update("jax_enable_preemption_service", False)  # it would catch SIGTERM, and go on
    # Hosts wait while the lead works alone, and a CPU would give up after half an hour. The user's own flags win.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_collective_timeout_seconds={_PATIENCE} {os.environ.get('XLA_FLAGS', '')}"
    try:
        # They also wait at the exit, while the lead measures and reports.
        jax.distributed.initialize(*given, local_device_ids=_local_gpus(os.environ), shutdown_timeout_seconds=_PATIENCE)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join the other hosts: {error} Check --coordinator, --processes and --process-id."
        ) from error


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"[^/\s]+:(\d+)", text)
    return match is not None and 0 < int(match[1]) < 2**16


def _local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """The `local_device_ids` for `jax.distributed.initialize`. None leaves the choice to JAX."""
    if environment.get("JAX_LOCAL_DEVICE_IDS") or (place := _place_on_host(environment)) is None:
        return None
    rank, processes = place
    if processes == 1:
        return _ALL_GPUS
    if not (gpus := _visible_gpus(environment)):
        return None
    on_host = int(environment.get("SLURM_GPUS_ON_NODE", gpus))
    if "SLURM_GPUS_PER_TASK" in environment or gpus < max(processes, on_host):
        return _ALL_GPUS  # the launcher has shared them out already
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
    for name in _VISIBLE_GPUS:
        if name in environment:
            return len([gpu for gpu in environment[name].split(",") if gpu])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
