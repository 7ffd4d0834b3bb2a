"""The stage that holds a run's fits: writing it, and reading it from a run of any study."""

import os
from collections.abc import Sequence

import jax

from jaxbil.errors import InputError, StorageError
from jaxbil.language.model.transformer import Transformer, require_transformer
from jaxbil.language.passes import ForwardPass
from jaxbil.language.quadratic.approximation import Approximation
from jaxbil.language.quadratic.fit import FitText, QuadraticFit, require_fit_of, require_usable, text_of
from jaxbil.language.quadratic.fitting import fit_layers, layer_stage
from jaxbil.language.text.documents import TextSample
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.workspace import Workspace
from jaxbil.study.runs import Runs
from jaxbil.tensor.arrays import as_python

_FIT = "fit"
_TEXT = "text"


def fit_in_stages(
    workspace: Workspace, lm: Transformer, layers: Sequence[int], sample: TextSample, forward: ForwardPass | None = None
) -> dict[int, QuadraticFit]:
    stage = workspace.stages / _FIT
    text = hosts.from_lead(lambda: (stage / _TEXT).once(FitText, lambda: FitText.of(sample, lm.config.d_model)))
    approximations = fit_layers(lm, layers, sample, stage, workspace.progress, forward)
    return {layer: QuadraticFit(lm, layer, approximation, text) for layer, approximation in approximations.items()}


def load_quadratic(path: Runs | str | os.PathLike[str], layer: int, lm: Transformer | None = None) -> QuadraticFit:
    """That layer's fit, from a run of `jaxbil quadratic` or `jaxbil circuits`.

    Its `form` needs no model. Pass the one that was fitted as `lm` to measure errors, or to use it in `Circuits`.
    """
    folder = RunFolder(path.path if isinstance(path, Runs) else path)
    stage = folder.stages / _FIT
    layers = sorted(int(name.removeprefix("layer-")) for name in stage.names() if name.startswith("layer-"))
    if not folder.holds_run or not layers:
        borrowed = folder.read_config().values.get("fit") if folder.holds_run else None
        remedy = f"It used that of {borrowed}" if borrowed else "Give the --out folder of `jaxbil quadratic`"
        raise InputError(f"{folder.path} holds no finished fit. {remedy}.")
    if isinstance(layer, Transformer):
        raise InputError("The layer comes before the model: call load_quadratic(path, layer, lm).")
    layer = as_python(layer)
    if type(layer) is not int or layer not in layers:
        raise InputError(
            f"{folder.path} has no fit of layer {layer!r}, but of: {', '.join(map(str, layers))}. "
            "Fit that layer with `jaxbil quadratic`, which can add it to a run of its own."
        )
    text = (stage / _TEXT).latest_record(FitText)
    approximation = layer_stage(stage, layer).latest_record(Approximation)
    if text is None or approximation is None:
        raise StorageError(
            f"The fit in {stage.path} is damaged. To compute it again, delete {folder.results} and repeat the "
            "command that made the run."
        )
    fit = QuadraticFit(None, layer, jax.device_put(approximation[1]), text[1], folder.read_config().values)
    if lm is None:
        return fit
    require_transformer(lm)
    require_fit_of(lm, fit)
    return QuadraticFit(lm, layer, fit._approximation, text[1])


def load_on_the_lead(path: str | os.PathLike[str], layer: int, lm: Transformer) -> QuadraticFit:
    """`load_quadratic` for all hosts together, of which only the lead needs the folder."""

    def load() -> tuple[Approximation, FitText]:
        fit = load_quadratic(path, layer, lm)
        require_usable(fit)
        return fit._approximation, text_of(fit)

    return QuadraticFit(lm, layer, *hosts.from_lead(load))
