"""The studies, by the names that their runs store. Their code is imported when it is first needed."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from jaxbil.errors import ConfigError, StorageError
from jaxbil.experiments.config import Settings


class Study(NamedTuple):
    """Where the three parts of a study are. A small study has them all in one module.

    Attributes:
        config: its `Settings`, as "module:Class".
        run: the module of `run(config, workspace) -> Findings`, which takes `data` too if callers may pass their own.
        page: the module of `make_page(runs) -> Page` and `summary(runs) -> DataFrame`. It may add
            `findings(runs) -> list[str]`, which the command prints.
    """

    config: str
    run: str
    page: str


STUDIES = {
    "vision": Study(
        "jaxbil.experiments.vision.config:VisionConfig",
        "jaxbil.experiments.vision.study",
        "jaxbil.experiments.vision.page",
    ),
    "noise": Study(
        "jaxbil.experiments.noise.config:NoiseConfig", "jaxbil.experiments.noise.study", "jaxbil.experiments.noise.page"
    ),
    "sizes": Study(
        "jaxbil.experiments.sizes.config:SizeConfig", "jaxbil.experiments.sizes.study", "jaxbil.experiments.sizes.page"
    ),
    "challenge": Study(
        "jaxbil.experiments.challenge.config:ChallengeConfig",
        "jaxbil.experiments.challenge.study",
        "jaxbil.experiments.challenge.page",
    ),
    "masks": Study(
        "jaxbil.experiments.masks.config:MaskConfig", "jaxbil.experiments.masks.study", "jaxbil.experiments.masks.page"
    ),
    "transfer": Study(
        "jaxbil.experiments.transfer.config:TransferConfig",
        "jaxbil.experiments.transfer.study",
        "jaxbil.experiments.transfer.page",
    ),
    "cp": Study("jaxbil.experiments.cp.config:CPConfig", "jaxbil.experiments.cp.study", "jaxbil.experiments.cp.page"),
    "grokking": Study(
        "jaxbil.experiments.grokking.config:GrokkingConfig",
        "jaxbil.experiments.grokking.study",
        "jaxbil.experiments.grokking.page",
    ),
    "boolean": Study(
        "jaxbil.experiments.boolean.config:BooleanConfig",
        "jaxbil.experiments.boolean.study",
        "jaxbil.experiments.boolean.page",
    ),
    "classifier": Study(
        "jaxbil.experiments.classifier.config:ClassifierConfig",
        "jaxbil.experiments.classifier.study",
        "jaxbil.experiments.classifier.page",
    ),
    "quadratic": Study(
        "jaxbil.experiments.quadratic.config:QuadraticConfig",
        "jaxbil.experiments.quadratic.study",
        "jaxbil.experiments.quadratic.page",
    ),
    "circuits": Study(
        "jaxbil.experiments.circuits.config:CircuitsConfig",
        "jaxbil.experiments.circuits.study",
        "jaxbil.experiments.circuits.page",
    ),
    "language": Study(
        "jaxbil.experiments.language.config:LanguageConfig",
        "jaxbil.experiments.language.study",
        "jaxbil.experiments.language.page",
    ),
}
OWN_SWEEP = "own_sweep"  # of a user's own task, which has only a page
_OWN_SWEEP_PAGE = "jaxbil.experiments.own_sweep.page"


def config_class(study: str) -> type[Settings]:
    return pkgutil.resolve_name(STUDIES[study].config)


def run_function(study: str) -> Callable[..., Any]:
    return importlib.import_module(STUDIES[study].run).run


def page_module(study: str) -> ModuleType:
    if study not in (*STUDIES, OWN_SWEEP):
        raise StorageError(f"The folder holds a {study!r} run, which needs a newer jaxbil.")
    return importlib.import_module(_OWN_SWEEP_PAGE if study == OWN_SWEEP else STUDIES[study].page)


def study_of(config: object) -> str:
    """The study that this config is for. Users may subclass a config."""
    for kind in type(config).__mro__:
        for name, study in STUDIES.items():
            if study.config == f"{kind.__module__}:{kind.__name__}":
                return name
    raise ConfigError(f"Expected a config, such as load_config('vision.py'); got {type(config).__name__}.")
