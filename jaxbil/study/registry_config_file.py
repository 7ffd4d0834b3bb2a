"""Finding and running a config file."""

import inspect
import os
import runpy
import traceback
from pathlib import Path
from typing import Any

from jaxbil.errors import ConfigError, suggest
from jaxbil.study.config import Settings
from jaxbil.study.registry import STUDIES, config_class

_PACKAGE = Path(__file__).parents[1]
_LARGEST_FILE = 500_000  # bytes. Compiling takes several hundred times a file's size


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
    if (own := Path(name).expanduser()).is_file():
        return own
    if found := shipped.get(name.removesuffix(".py") + ".py"):
        return found
    raise ConfigError(f"{name!r} is neither a file nor a config that ships with jaxbil. {suggest(name, shipped)}")
