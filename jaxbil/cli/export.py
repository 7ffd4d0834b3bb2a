"""`jaxbil export`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxbil
from jaxbil.cli import checkpoints
from jaxbil.errors import InputError

if TYPE_CHECKING:
    from jaxbil import Runs, Spectrum


def add_to(commands: Any) -> None:
    about = "write a model or its spectrum as safetensors that PyTorch loads"
    parser = commands.add_parser("export", help=about, description=f"W{about[1:]}.", allow_abbrev=False)
    parser.add_argument("source", metavar="SRC", help="a finished run, or a checkpoint as for `jaxbil convert`")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder, or a new .safetensors file")
    parser.add_argument(
        "--where",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="which model of a run, by its row in runs.csv, as in regime=full seed=42",
    )
    parser.add_argument(
        "--spectrum",
        action="store_true",
        help="write eigenpairs: a classifier's over its inputs, or those that a circuit or language run stored",
    )
    parser.add_argument("--rank", type=int, metavar="K", help="with --spectrum, keep the K leading eigenpairs")
    checkpoints.add_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from jaxbil.storage.files import refuse_occupied
    from jaxbil.storage.folder import RunFolder

    if options.rank is not None and not options.spectrum:
        raise InputError("--rank is the number of eigenpairs to write, so it needs --spectrum.")
    refuse_occupied(options.destination)  # before a long download or decomposition
    chosen = _from_run(options) if RunFolder(options.source).holds_run else _from_checkpoint(options)
    write = jaxbil.export_spectrum if options.spectrum else jaxbil.export_model
    print(f"Wrote {write(chosen, options.destination)}.")


def _from_checkpoint(options: argparse.Namespace) -> Any:
    if options.where:
        raise InputError(f"--where chooses a model of a run, and {options.source} is no run folder.")
    model = checkpoints.load(options.source, checkpoints.kind_of(options.source, options), options)
    return _decomposed(model, options.rank) if options.spectrum else model


def _from_run(options: argparse.Namespace) -> Any:
    from jaxbil.language.circuits.eigenpairs import stored_spectrum

    checkpoints.given_options(options, options.source, "run", allowed=())
    runs = jaxbil.load_runs(options.source)
    if runs.results["experiment"] == "quadratic":
        raise InputError(
            f"{options.source} holds quadratic fits, and no model or spectrum. For a spectrum, export a run of "
            "`jaxbil circuits --fit`. From Python, a fit's weights are in jaxbil.load_quadratic(run, layer).form."
        )
    where = _where(options.where, runs)
    if not options.spectrum:
        return runs.model(**where)
    if runs.results["experiment"] not in ("circuits", "language"):
        return _decomposed(runs.model(**where), options.rank)
    if stray := where.keys() - {"mlp", "seed"}:
        raise InputError(f"A stored spectrum is chosen by its mlp and seed alone. Leave out {', '.join(stray)}.")
    spectrum = stored_spectrum(runs, **where)
    if options.rank is None:
        return spectrum
    if not 1 <= options.rank <= spectrum.k:
        raise InputError(f"The run stored {spectrum.k} eigenpairs of each feature. Give a --rank from 1 to that.")
    return spectrum.truncate(options.rank)


def _decomposed(model: Any, rank: int | None) -> "Spectrum":
    if not isinstance(model, jaxbil.BilinearMLP | jaxbil.CPModel):
        raise InputError(
            "--spectrum needs a bilinear classifier, or a run of `jaxbil circuits` or language.py. For any other "
            "form, call jaxbil.export_spectrum(jaxbil.decompose(form), path) from Python."
        )
    return jaxbil.decompose(model.interaction(), rank)


def _where(pairs: list[str], runs: "Runs") -> dict[str, Any]:
    """The values as the table holds them. One that it lacks stays text, for `Runs` to name the choices."""
    where = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--where takes KEY=VALUE pairs, as in seed=42; got {pair!r}.")
        if key in where:
            raise InputError(f"--where names {key} twice, and one model is exported at a time. Give one value.")
        cells = runs.table[key].tolist() if key in runs.table else []
        where[key] = next((cell for cell in cells if _spells(text, cell)), text)
    return where


def _spells(text: str, cell: Any) -> bool:
    try:
        return text == str(cell) or float(text) == cell
    except ValueError:
        return False
