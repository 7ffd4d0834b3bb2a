"""The list of studies. A study is a folder beside this file, with three modules.

- `config.py` has its config, a `Settings`.
- `study.py` has `run(config, workspace) -> Findings`, and takes `data` too if callers may pass their own.
- `page.py` has `make_page(runs) -> Page` and `summary(runs) -> DataFrame`, and may add `findings(runs) -> list[str]`.
"""

import importlib
from types import ModuleType

from jaxbil.errors import ConfigError
from jaxbil.experiments.config import Settings

# Each study's folder, which is also the name that its runs store, and the class of its config.
STUDIES = {
    "vision": "VisionConfig",
    "noise": "NoiseConfig",
    "sizes": "SizeConfig",
    "challenge": "ChallengeConfig",
    "masks": "MaskConfig",
    "transfer": "TransferConfig",
    "cp": "CPConfig",
    "grokking": "GrokkingConfig",
    "boolean": "BooleanConfig",
    "classifier": "ClassifierConfig",
    "quadratic": "QuadraticConfig",
    "circuits": "CircuitsConfig",
    "language": "LanguageConfig",
}


def study_module(study: str, module: str) -> ModuleType:
    return importlib.import_module(f"jaxbil.experiments.{study}.{module}")


def config_class(study: str) -> type[Settings]:
    return getattr(study_module(study, "config"), STUDIES[study])


def study_of(config: object) -> str:
    """The study that this config is for. Users may subclass a config."""
    for kind in type(config).__mro__:
        for study, name in STUDIES.items():
            if kind.__name__ == name and kind is config_class(study):
                return study
    raise ConfigError(f"Expected a config, such as load_config('vision.py'); got {type(config).__name__}.")
