"""The studies, by the names that their runs store. Their code is imported when it is first needed."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from jaxbil.errors import ConfigError, StorageError
from jaxbil.study.config import Settings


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
        "jaxbil.classifiers.studies.vision.study_config:VisionConfig",
        "jaxbil.classifiers.studies.vision.study",
        "jaxbil.classifiers.studies.vision.page_page",
    ),
    "noise": Study(
        "jaxbil.classifiers.studies.noise_config:NoiseConfig",
        "jaxbil.classifiers.studies.noise_study",
        "jaxbil.classifiers.studies.noise",
    ),
    "sizes": Study(
        "jaxbil.classifiers.studies.sizes_config:SizeConfig",
        "jaxbil.classifiers.studies.sizes_study",
        "jaxbil.classifiers.studies.sizes",
    ),
    "challenge": Study(
        "jaxbil.classifiers.studies.challenge_config:ChallengeConfig",
        "jaxbil.classifiers.studies.challenge_study",
        "jaxbil.classifiers.studies.challenge_page",
    ),
    "masks": Study(
        "jaxbil.classifiers.studies.masks_config:MaskConfig",
        "jaxbil.classifiers.studies.masks_study",
        "jaxbil.classifiers.studies.masks_page",
    ),
    "transfer": Study(
        "jaxbil.classifiers.studies.transfer_config:TransferConfig",
        "jaxbil.classifiers.studies.transfer_study",
        "jaxbil.classifiers.studies.transfer_page",
    ),
    "cp": Study(
        "jaxbil.classifiers.studies.cp_config:CPConfig",
        "jaxbil.classifiers.studies.cp_study",
        "jaxbil.classifiers.studies.cp_page",
    ),
    "grokking": Study(
        "jaxbil.classifiers.studies.grokking_config:GrokkingConfig",
        "jaxbil.classifiers.studies.grokking_study",
        "jaxbil.classifiers.studies.grokking_page",
    ),
    "boolean": Study(
        "jaxbil.boolean.study.config:BooleanConfig",
        "jaxbil.boolean.study.study_study",
        "jaxbil.boolean.study.page",
    ),
    "classifier": Study(
        "jaxbil.classifiers.studies.checkpoint_config:ClassifierConfig",
        "jaxbil.classifiers.studies.checkpoint",
        "jaxbil.classifiers.studies.checkpoint_page",
    ),
    "quadratic": Study(
        "jaxbil.language.quadratic.study_config:QuadraticConfig",
        "jaxbil.language.quadratic.study",
        "jaxbil.language.quadratic.page",
    ),
    "circuits": Study(
        "jaxbil.language.circuits.config:CircuitsConfig",
        "jaxbil.language.circuits.study",
        "jaxbil.language.circuits.pages.page",
    ),
    "language": Study(
        "jaxbil.language.training.config:LanguageConfig",
        "jaxbil.language.training.study",
        "jaxbil.language.training.page",
    ),
}
OWN_SWEEP = "own_sweep"  # of a user's own task, which has only a page
_OWN_SWEEP_PAGE = "jaxbil.study.own_sweep_page"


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
