"""The errors that bad input raises. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class JaxbilError(Exception):
    """Base of every error that the caller can put right."""


class InputError(JaxbilError, ValueError):
    """An argument has the wrong shape, type or value."""


class NotQuadraticError(InputError):
    """The model is not a quadratic function of its input, so it has no interaction tensor."""


class ConfigError(JaxbilError, ValueError):
    """A config file, key or value is wrong."""


class DataError(JaxbilError):
    """A data set is missing or damaged."""


class CheckpointError(JaxbilError):
    """Another library's checkpoint is missing or damaged, or needs something that jaxbil does not implement."""


class StorageError(JaxbilError):
    """A run folder cannot be read, or must not be written."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, then all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(known)}."
