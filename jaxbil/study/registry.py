"""The studies, by the names that their runs store, and the config files that choose one.

A study's code is imported when it is first needed.
"""

import importlib
import inspect
import os
import pkgutil
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jaxbil.errors import ConfigError, StorageError, suggest
from jaxbil.study.config import Settings
from jaxbil.study.custom_sweep import CUSTOM_SWEEP

_PACKAGE = Path(__file__).parents[1]
_LARGEST_FILE = 500_000  # bytes of a config. Compiling takes several hundred times a file's size


class Study(NamedTuple):
    """Where the three parts of a study are. A part that is not named is in the module of its config.

    Attributes:
        config: its `Settings`, as "module:Class".
        run: the module of `run(config, workspace) -> Findings`, which takes `data` too if callers may pass their own.
        page: the module of `make_page(runs) -> Page` and `summary(runs) -> DataFrame`. It may add
            `paragraphs(runs) -> list[str]`, which the command prints.
    """

    config: str
    run: str | None = None
    page: str | None = None


STUDIES = {
    # Classifiers, which `jaxbil train` trains
    "vision": Study(
        "jaxbil.classifiers.studies.config:VisionConfig",
        run="jaxbil.classifiers.studies.vision.study",
        page="jaxbil.classifiers.studies.vision.study",
    ),
    "noise": Study("jaxbil.classifiers.studies.noise:NoiseConfig"),
    "sizes": Study("jaxbil.classifiers.studies.sizes:SizeConfig"),
    "challenge": Study("jaxbil.classifiers.studies.challenge:ChallengeConfig"),
    "masks": Study("jaxbil.classifiers.studies.masks:MaskConfig"),
    "transfer": Study(
        "jaxbil.classifiers.studies.transfer:TransferConfig", page="jaxbil.classifiers.studies.transfer_page"
    ),
    "cp": Study("jaxbil.classifiers.studies.cp:CPConfig", page="jaxbil.classifiers.studies.cp_page"),
    "grokking": Study(
        "jaxbil.classifiers.studies.grokking:GrokkingConfig", page="jaxbil.classifiers.studies.grokking_page"
    ),
    # Nets that learn Boolean formulas
    "boolean": Study(
        "jaxbil.boolean.study.config:BooleanConfig", run="jaxbil.boolean.study.study", page="jaxbil.boolean.study.page"
    ),
    # A classifier that was trained elsewhere, for `jaxbil report`
    "classifier": Study("jaxbil.classifiers.studies.checkpoint:ClassifierConfig"),
    # Language models: `jaxbil attribute`, `quadratic` and `circuits`, and training one
    "attribution": Study(
        "jaxbil.language.attribution.study:AttributionConfig", page="jaxbil.language.attribution.page"
    ),
    "quadratic": Study(
        "jaxbil.language.quadratic.study:QuadraticConfig",
        page="jaxbil.language.quadratic.page",
    ),
    "circuits": Study(
        "jaxbil.language.circuits.config:CircuitsConfig",
        run="jaxbil.language.circuits.study",
        page="jaxbil.language.circuits.pages.page",
    ),
    "language": Study(
        "jaxbil.language.training.config:LanguageConfig",
        run="jaxbil.language.training.study",
        page="jaxbil.language.training.page",
    ),
}


def config_class(study: str) -> type[Settings]:
    return pkgutil.resolve_name(STUDIES[study].config)


def run_function(study: str) -> Callable[..., Any]:
    return _module_of(study, "run").run


def page_module(study: str) -> ModuleType:
    if study == CUSTOM_SWEEP:
        return importlib.import_module("jaxbil.study.custom_sweep_page")
    if study not in STUDIES:
        raise StorageError(f"The folder holds a {study!r} run, which needs a newer jaxbil.")
    return _module_of(study, "page")


def _module_of(study: str, part: str) -> ModuleType:
    return importlib.import_module(getattr(STUDIES[study], part) or STUDIES[study].config.partition(":")[0])


def study_of(config: object) -> str:
    """The study that this config is for. Users may subclass a config."""
    for kind in type(config).__mro__:
        for name, study in STUDIES.items():
            if study.config == f"{kind.__module__}:{kind.__name__}":
                return name
    raise ConfigError(f"Expected a config, such as load_config('vision.py'); got {type(config).__name__}.")


def load_config(spec: str | os.PathLike[str], /, **overrides: Any) -> Any:
    """The config that `FILE[:variant]` names, as `--config` takes it, with `overrides` applied.

    >>> load_config("vision.py:quick", epochs=3).epochs
    3
    """
    name, variant = split_spec(spec)
    if (study := _study_without_a_file(name)) is not None and variant is None:
        return config_class(study)(**overrides)
    path = _find(name)
    if path.stat().st_size > _LARGEST_FILE:
        raise ConfigError(f"{path} is too large for a config, at over {_LARGEST_FILE:,} bytes. Move its data out.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if not callable(get_config):
            raise ConfigError(f"{path} defines no get_config(variant). Start from a copy of {_shipped()}/vision.py.")
        parameters = list(inspect.signature(get_config).parameters.values())
        required = bool(parameters) and parameters[0].default is inspect.Parameter.empty
        config = get_config(variant) if variant or required else get_config()
    except ConfigError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise ConfigError(f"The config failed in {place}: {type(error).__name__}: {error}") from error
    if not isinstance(config, Settings):
        raise ConfigError(
            f"get_config in {path} must return a config such as jaxbil.VisionConfig(...); got {type(config).__name__}."
        )
    return config.replace(**overrides)


def split_spec(spec: str | os.PathLike[str]) -> tuple[str, str | None]:
    text = os.fspath(spec)
    name, colon, variant = text.rpartition(":")
    is_variant = colon and not variant.endswith(".py")  # a path may hold a colon too
    return (name, variant or None) if is_variant else (text, None)


def _shipped() -> Path:
    """The configs folder: inside the package when installed from a wheel, beside it in a checkout."""
    return _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def _study_without_a_file(name: str) -> str | None:
    """A study needs a file in configs/ only for its variants. Without one, its name gives its defaults."""
    study = name.removesuffix(".py")
    if study in STUDIES and not Path(name).is_file() and not (_shipped() / f"{study}.py").exists():
        return study
    return None


def _find(name: str) -> Path:
    shipped = {path.name: path for path in sorted(_shipped().glob("*.py"))}
    if (path := Path(name).expanduser()).is_file():
        return path
    if found := shipped.get(name.removesuffix(".py") + ".py"):
        return found
    raise ConfigError(f"{name!r} is neither a file nor a config that ships with jaxbil. {suggest(name, shipped)}")
