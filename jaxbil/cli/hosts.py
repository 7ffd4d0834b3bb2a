"""The options of a command that several hosts can share."""

import argparse
import atexit
import contextlib
import logging
import os
import re
from collections.abc import Iterator

from jaxbil.cli.hosts_gpus import own_gpus
from jaxbil.errors import ConfigError, JaxbilError

_log = logging.getLogger(__name__)

_MOST_PROCESSES = 100_000
_PATIENCE = 7 * 24 * 3600  # seconds. A host that dies is noticed by its heartbeat, long before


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
        jax.distributed.initialize(*given, local_device_ids=own_gpus(os.environ), shutdown_timeout_seconds=_PATIENCE)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join the other hosts: {error} Check --coordinator, --processes and --process-id."
        ) from error


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"[^/\s]+:(\d+)", text)
    return match is not None and 0 < int(match[1]) < 2**16
