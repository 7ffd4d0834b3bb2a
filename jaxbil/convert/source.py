"""Where a checkpoint's files are: in a folder, or in a repo on the Hugging Face Hub."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Self

from jaxbil.errors import CheckpointError

_USUAL_FILES = (
    "params.npz",
    "ae.pt",
    "ae.safetensors",
    "cfg.json",
    "config.json",
    "model.safetensors",
    "sae.safetensors",
    "sae_weights.safetensors",
)
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*(/\w[\w.-]*)*/?")


@dataclasses.dataclass(frozen=True)
class Source:
    """A local `folder`, or with `repo` a folder within it. Hub files are fetched one by one, when asked for."""

    folder: Path
    repo: str | None = None

    @classmethod
    def of(cls, place: str | os.PathLike[str]) -> Self:
        """A path that exists, or else `owner/repo[/folder]`. A file stands for its folder."""
        path = local_path(place)
        if path.exists():
            return cls((path if path.is_dir() else path.parent).absolute())
        # A name that starts in a local folder is a mistyped path, which should not be sent to the Hub.
        if isinstance(place, str) and _REPO.fullmatch(place) and not Path(path.parts[0]).is_dir():
            inside = Path(*path.parts[2:])
            return cls(inside.parent if inside.name in _USUAL_FILES else inside, "/".join(path.parts[:2]))
        raise CheckpointError(f"{place} does not exist. Give a path, or a Hub repo as owner/name.")

    def __str__(self) -> str:
        return str(self.folder) if self.repo is None else Path(self.repo, self.folder).as_posix()

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, folder=self.folder / name)

    def find(self, name: str) -> Path | None:
        path = self.folder / name if self.repo is None else self._download(self.repo, name)
        return path if path is not None and path.is_file() else None

    def require(self, *names: str) -> Path:
        """The first of these files that is there."""
        for name in names:
            if path := self.find(name):
                return path
        raise CheckpointError(f"{self} has no {' or '.join(names)}. Check the name, and that the copy is complete.")

    def _download(self, repo: str, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(repo, (self.folder / name).as_posix()))
        except errors.LocalEntryNotFoundError as error:
            # Offline, a file that the repo lacks fails in the same way. The cache remembers which those are.
            known = huggingface_hub.try_to_load_from_cache(repo, (self.folder / name).as_posix())
            if known is huggingface_hub._CACHED_NO_EXIST:
                return None
            raise CheckpointError(
                f"{self} is no local path, the Hub cannot be reached, and {name} is not cached. "
                "Download the files elsewhere, and pass their folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self} is no local path, and the Hub has no repo {repo} that you can read. "
                "Check the name; for a private or gated repo, log in with `hf auth login`."
            ) from error
        except Exception as error:  # the client's transport errors share no base class
            raise CheckpointError(f"Fetching {name} from {self} failed: {error}. Try again.") from error


def local_path(place: str | os.PathLike[str]) -> Path:
    """`place` as a path that can be looked up, whether or not something is there."""
    if not isinstance(place, str | os.PathLike):
        raise CheckpointError(f"Expected a path or a Hub repo's name; got {type(place).__name__}.")
    try:
        path = Path(place).expanduser()
        path.exists()  # raises for a name that is too long, or a folder that may not be entered
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {place}: {getattr(error, 'strerror', error)}. Check the path.") from error
    return path


def check_contents(path: Path) -> None:
    """Refuse what a failed download leaves in a file's place."""
    try:
        with path.open("rb") as file:
            start = file.read(64).lstrip().lower()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repo.")
    if start.startswith((b"<!doctype", b"<html")):
        raise CheckpointError(f"{path} is a web page. Download the file itself, from its raw link.")
    if path.stat().st_size == 0:
        raise CheckpointError(f"{path} is empty. Download or save it again.")


def unreadable(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged: {str(cause)[:300]}. Download or save it again.")
