"""The files of a run folder, and which of them jaxbil wrote. docs/formats.md describes them."""

import base64
import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxbil.errors import StorageError
from jaxbil.files import cannot_write, json_text, read_json, write_json
from jaxbil.store import FORMAT_VERSION, check_version
from jaxbil.workspace.stage import Stage

_MARK = "_jaxbil"  # a key that no other tool, and no user's config, has
_HEADER_KEYS = ("format_version", _MARK)
_FORMAT_1_OUTPUTS = {"circuits": ("features.csv",), "language": ("features.csv", "models")}
_FORMAT_1_STUDIES = (
    "vision", "noise", "sizes", "challenge", "masks", "transfer", "cp", "boolean", "classifier", "circuits", "language",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class StoredConfig:
    """A config.json.

    Attributes:
        own_sweep: whether the run is of a user's own task, whose `values` are whatever they chose.
        outputs: the names of the files and folders that the run writes beyond the usual ones.
    """

    values: dict[str, Any]
    own_sweep: bool
    outputs: Sequence[str] = ()

    def text(self) -> str:
        mark = {"own_sweep": self.own_sweep, "outputs": self.outputs}
        return json_text({"format_version": FORMAT_VERSION, _MARK: mark, **without_header(self.values)})


def without_header(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _HEADER_KEYS}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111, since pathlib's raises for a name such as ~draft
        try:
            self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise StorageError(f"Cannot use {self.path} as a run folder: {cause}. Choose another name.") from error
        self.config = self.path / "config.json"
        self.checkpoints = self.path / "checkpoint"
        self.analysis = self.path / "analysis.npz"
        self.results = self.path / "results.json"
        self.models = self.path / "models"
        self.table = self.path / "runs.csv"
        self.figures = self.path / "figures"
        self.explorer = self.path / "explorer"
        self.report = self.path / "report.html"
        self._view_list = self.path / ".views.json"

    @property
    def stages(self) -> Stage:
        """For reading. Training saves here, and every other stage under its name."""
        return Stage(self.checkpoints)

    @property
    def holds_run(self) -> bool:
        """Whether jaxbil wrote config.json. Other tools write such files too, some with a format_version."""
        try:
            config = read_json(self.config)
        except StorageError:
            return False
        if "format_version" not in config:
            return False
        if isinstance(config.get(_MARK), dict):
            return True
        # Format 1 has no mark.
        return _is_format_1_study(config) or any(self.checkpoints.glob("*/checkpoint.json"))

    def progress(self) -> tuple[bool, bool, int]:
        """Orders copies of a run: whether there is one, whether it has results, and the steps of all its stages."""
        latest: dict[Path, int] = {}
        for manifest in self.checkpoints.glob("**/checkpoint.json"):
            if manifest.parent.name.isdecimal():
                stage = manifest.parent.parent
                latest[stage] = max(latest.get(stage, 0), int(manifest.parent.name) + 1)  # a record is step 0
        return self.holds_run, self.results.exists(), sum(latest.values())

    def read_config(self) -> StoredConfig:
        if not self.config.is_file():
            raise StorageError(f"{self.path} is not a run folder: it has no config.json. Check the path.")
        config = read_json(self.config)
        check_version(config, self.config)
        values = without_header(config)
        if isinstance(mark := config.get(_MARK), dict):
            inside = [name for name in mark.get("outputs", ()) if name == Path(name).name and name.strip(".")]
            return StoredConfig(values, bool(mark.get("own_sweep")), inside)
        if _is_format_1_study(config):
            return StoredConfig(values, own_sweep=False, outputs=_FORMAT_1_OUTPUTS.get(config["experiment"], ()))
        return StoredConfig(values, own_sweep=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when its process dies, however it dies."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(
                f"Another process is writing {self.path}. Wait for it, or choose another folder with --out."
            ) from None
        except OSError as error:
            raise cannot_write(self.path, error) from error
        try:
            yield
        finally:
            lock.release()

    def reserved_paths(self, config: StoredConfig) -> list[Path]:
        """Where a run of that config may come to write."""
        usual = [self.results, self.checkpoints, self.analysis, self.table, self.report, self.figures]
        return [*usual, *(self.path / name for name in config.outputs)]

    def written_paths(self, config: StoredConfig) -> list[Path]:
        """What the stored run wrote, in an order of removal that never leaves a part of it looking finished."""
        views = [*self.views(), self._view_list]
        if config.own_sweep:
            return [self.checkpoints, *views]
        extras = [self.path / name for name in config.outputs]
        return [self.results, self.checkpoints, self.analysis, self.table, self.report, *extras, *views]

    def views(self) -> list[Path]:
        """The page, tables and figures that jaxbil last wrote here. Users' own files may lie among them."""
        with contextlib.suppress(StorageError):  # the list is missing or damaged
            paths = [self.path / name for name in read_json(self._view_list).get("files", [])]
            folders = (self.path, self.figures, self.explorer)
            return [path for path in paths if path.parent in folders and path.is_file()]
        if not self.report.is_file() or self.read_config().own_sweep:
            return []
        # Format 1 keeps no list, but its page holds a copy of each of its figures.
        page = self.report.read_bytes()
        return [path for path in self.figures.glob("*.png") if base64.b64encode(path.read_bytes()) + b'"' in page]

    def list_views(self, paths: Iterable[Path]) -> None:
        write_json(self._view_list, {"files": sorted({path.relative_to(self.path).as_posix() for path in paths})})

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise cannot_write(path, error) from error


def _is_format_1_study(config: Mapping[str, Any]) -> bool:
    return config.get("experiment") in _FORMAT_1_STUDIES and "data_fingerprint" in config
