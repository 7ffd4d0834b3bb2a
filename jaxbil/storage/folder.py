"""The files of a run folder, and which of them jaxbil wrote. docs/runs.md describes them."""

import base64
import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxbil.errors import StorageError
from jaxbil.runtime.interrupts import uninterrupted
from jaxbil.storage.files import (
    PARTIAL_SUFFIX,
    cannot_write,
    json_bytes,
    read_json,
    remove,
    write_atomically,
    write_together,
)
from jaxbil.storage.stage import Stage
from jaxbil.storage.store import FORMAT_VERSION, check_version

_MARK = "_jaxbil"  # a key that no other tool, and no user's config, has
_HEADER_KEYS = ("format_version", _MARK)
_REPLACEMENT = "replacement"
_EARLIER = "earlier-"
_LOCK = ".lock"
_SAVED_MODELS = ("sae-in", "sae-out", "seed-*/transformer", "seed-*/sae-in", "seed-*/sae-out", "seed-*/sae-out-v?")
_FORMAT_1_OUTPUTS = {"circuits": ("features.csv",), "language": ("features.csv", "models")}
_FORMAT_1_STUDIES = (
    "vision", "noise", "sizes", "challenge", "masks", "transfer", "cp", "boolean", "classifier", "circuits", "language",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class StoredConfig:
    """A config.json.

    Attributes:
        custom_sweep: whether the run is of a user's own task, whose `values` are whatever they chose.
        outputs: the names of the files and folders that the run writes beyond the usual ones.
    """

    values: dict[str, Any]
    custom_sweep: bool
    outputs: Sequence[str] = ()

    def encoded(self) -> bytes:
        mark = {"own_sweep": self.custom_sweep, "outputs": self.outputs}
        return json_bytes({"format_version": FORMAT_VERSION, _MARK: mark, **without_header(self.values)})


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
        self._approved = self.path / f"{_REPLACEMENT}.ready"

    @property
    def replacement(self) -> "RunFolder":
        """Where a run that is to replace this one is written until it has finished."""
        return RunFolder(self.path / (_REPLACEMENT + PARTIAL_SUFFIX))

    @property
    def final_path(self) -> Path:
        """Where the run will be found, which for a replacement is the folder of the run that it replaces."""
        return self.path.parent if self.path.name == self.replacement.path.name else self.path

    @property
    def is_being_replaced(self) -> bool:
        return self._approved.exists()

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

    def progress(self) -> tuple[int, ...]:
        """Orders copies of a run: whether there is one, whether it has results, and the steps of all its stages.

        The same of its replacement breaks a tie.
        """
        latest: dict[Path, int] = {}
        for manifest in self.checkpoints.glob("**/checkpoint.json"):
            if manifest.parent.name.isdecimal():
                stage = manifest.parent.parent
                latest[stage] = max(latest.get(stage, 0), int(manifest.parent.name) + 1)  # a record is step 0
        replacement = self.replacement.progress() if self.holds_run else ()
        return self.holds_run, self.results.exists(), sum(latest.values()), *replacement

    def read_config(self) -> StoredConfig:
        if not self.config.is_file():
            raise StorageError(f"{self.path} is not a run folder: it has no config.json. Check the path.")
        config = read_json(self.config)
        check_version(config, self.config)
        values = without_header(config)
        if isinstance(mark := config.get(_MARK), dict):
            match mark:
                case {"own_sweep": bool(custom_sweep), "outputs": list(names)} if all(type(n) is str for n in names):
                    inside = [name for name in names if name == Path(name).name and name.strip(".")]
                    return StoredConfig(values, custom_sweep, inside)
            raise StorageError(f"{self.config} is damaged: its {_MARK} is incomplete. Restore it from a copy.")
        if _is_format_1_study(config):
            return StoredConfig(values, custom_sweep=False, outputs=_FORMAT_1_OUTPUTS.get(config["experiment"], ()))
        return StoredConfig(values, custom_sweep=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when its process dies, however it dies."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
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
            if self.is_being_replaced:  # the last writer was killed
                self._move_in()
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
        if config.custom_sweep:
            return [self.checkpoints, *views]
        extras = [self.path / name for name in config.outputs]
        if self.models in extras:  # users save models of their own there too
            extras.remove(self.models)
            extras += [path for pattern in _SAVED_MODELS for path in self.models.glob(pattern)]
        return [self.results, self.checkpoints, self.analysis, self.table, self.report, *extras, *views]

    def adopt_replacement(self) -> None:
        """Put the finished `replacement` in this run's place. The caller holds the lock."""
        draft = self.replacement.path
        doomed = {*self.written_paths(self.read_config()), self.config}
        remove(draft / _LOCK)  # from a report on it
        for path in draft.rglob("*"):
            target = self.path / path.relative_to(draft)
            merges = path.is_dir() and target.is_dir()
            if target.exists() and not merges and doomed.isdisjoint([target, *target.parents]):
                raise StorageError(
                    f"jaxbil did not write {target}, and the new run would replace it. Move or rename it, then repeat "
                    "the command without --overwrite."
                )
        with uninterrupted():
            draft.rename(self._approved)
            self._move_in()

    def _move_in(self) -> None:
        """Can be repeated from wherever it stopped, since config.json changes hands between removing and moving."""
        new = RunFolder(self._approved)
        try:
            if new.config.exists():
                old = self.read_config()
                remove(*self.written_paths(old))
                for folder in (*self.models.glob("seed-*"), self.models) if self.models.name in old.outputs else ():
                    with contextlib.suppress(OSError):  # it is missing, or holds the user's files
                        folder.rmdir()
                new.config.replace(self.config)
            _merge(new.path, self.path)
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def keep_results(self) -> Path:
        """Copy the finished run's numbers and views into a new subfolder, which opens as a run without its stages."""
        copy = next(path for n in itertools.count(1) if not (path := self.path / f"{_EARLIER}{n}").exists())
        paths = [self.config, self.analysis, *self.showing_numbers(), self._view_list, self.results]
        files = [path for path in paths if path.is_file()]
        write_together({copy / path.relative_to(self.path): path.read_bytes() for path in files})
        return copy

    def require_stages(self) -> None:
        if self.path.name.startswith(_EARLIER) and not self.checkpoints.exists():
            raise StorageError(
                f"{self.path} keeps only the page, tables and numbers of an earlier command. For its models or "
                f"eigenpairs, repeat that command on {self.path.parent}, and use that folder."
            )

    def showing_numbers(self) -> list[Path]:
        """The files that show a study's numbers. The tables of format 1 are not among its `views`."""
        tables = [self.table, *(self.path / name for name in self.read_config().outputs)]
        return [path for path in (self.report, *tables, *self.views()) if path.is_file()]

    def views(self) -> list[Path]:
        """The page, tables and figures that jaxbil last wrote here. Users' own files may lie among them."""
        if (listed := self._listed_views()) is not None:
            return [path for path in listed if path.is_file()]
        if not self.report.is_file() or self.read_config().custom_sweep:
            return []
        # Format 1 keeps no list, but its page holds a copy of each of its figures.
        page = self.report.read_bytes()
        return [path for path in self.figures.glob("*.png") if base64.b64encode(path.read_bytes()) + b'"' in page]

    def figure_formats(self) -> set[str]:
        """Those of the last figures, also once new numbers have removed them."""
        return {path.suffix[1:] for path in self._listed_views() or () if path.parent == self.figures}

    def _listed_views(self) -> list[Path] | None:
        with contextlib.suppress(StorageError, KeyError, TypeError):  # the list is missing or damaged
            paths = [self.path / name for name in read_json(self._view_list)["files"]]
            return [path for path in paths if path.parent in (self.path, self.figures, self.explorer)]
        return None

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those of the `paths` that exist, and are no view that jaxbil wrote."""
        config = self.read_config()
        ours = {*self.views(), *self.written_paths(config)}
        if not (config.custom_sweep or self._view_list.exists() or self.report.exists()):
            ours.update(self.figures.glob("*.png"))  # nothing else tells those of format 1
        return [path for path in paths if path.exists() and path not in ours]

    def list_views(self, paths: Iterable[Path]) -> None:
        names = sorted({path.relative_to(self.path).as_posix() for path in paths})
        write_atomically(self._view_list, json_bytes({"files": names}))


def _merge(source: Path, target: Path) -> None:
    """Move a file or folder, into the folder that is there if there is one."""
    if source.is_dir() and target.is_dir():
        for path in sorted(source.iterdir()):
            _merge(path, target / path.name)
        source.rmdir()
    else:
        shutil.move(source, target)


def _is_format_1_study(config: Mapping[str, Any]) -> bool:
    return config.get("experiment") in _FORMAT_1_STUDIES and "data_fingerprint" in config
