"""Named tensors from any file format, handed out against their expected shapes."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxbil.errors import CheckpointError
from jaxbil.storage.options import LARGEST_JSON, MOST_LAYERS, Options
from jaxbil.storage.source import Source, check_contents, unreadable
from jaxbil.storage.torch_file import load_torch, open_zip

_MOST_TENSORS = 16 * MOST_LAYERS
_CHECKED_AT_ONCE = 2**18  # elements
_MODEL_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json"))


class _Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    nbytes: int


class Tensors:
    """A converter takes each tensor once; `finish` then refuses any that are left."""

    def __init__(self, path: Path, entries: dict[str, _Entry]) -> None:
        _check_count(path, len(entries))
        self.path = path
        self.dtypes: dict[str, str] = {}  # of the tensors that `floats` has read, before it widened them
        self.beside: list[str] = []  # the file's tensors that lie outside its state dict
        self._entries = entries

    @classmethod
    def open(cls, path: Path) -> Self:
        """A .safetensors, .npz or torch.save file, or a folder's model.safetensors."""
        if path.is_dir():
            path = path / "model.safetensors"
        check_contents(path)
        if path.suffix.lower() == ".safetensors":
            return cls(path, _safetensors(path))
        return cls.of(path, _npz(path) if path.suffix == ".npz" else load_torch(path))

    @classmethod
    def of(cls, path: Path, saved: Any) -> Self:
        """The state dict in `saved`, which may lie beside a config or an optimiser's state."""

        def arrays(item: Any) -> dict[str, np.ndarray]:
            items = item.items() if isinstance(item, dict) else ()
            return {str(name): value for name, value in items if isinstance(value, np.ndarray)}

        inner = saved.items() if isinstance(saved, dict) else enumerate(saved) if type(saved) in (list, tuple) else ()
        found = {key: arrays(item) for key, item in inner if arrays(item)} or {"": arrays(saved)}
        if len(found) > 1:
            raise CheckpointError(f"{path} holds several state dicts: {list(found)}. Save the one you want alone.")
        [state] = found.values()
        if not state:
            raise CheckpointError(f"{path} holds no named tensors. Save torch.save(model.state_dict(), path).")
        entries = {name: _Entry(path, a.shape, functools.partial(np.asarray, a), a.nbytes) for name, a in state.items()}
        tensors = cls(path, entries)
        tensors.beside = [] if "" in found else list(arrays(saved))
        return tensors

    @classmethod
    def of_model(cls, source: Source, named: Path | None = None) -> Self:
        """A Hugging Face model's weights, in one file or in shards."""
        path = _weights_file(source, named)
        if path.suffix != ".json":
            return cls.open(path)
        entries: dict[str, _Entry] = {}
        for shard in _shards(path):
            found = cls.open(source.require(shard))._entries
            if twice := sorted(set(found) & set(entries)):
                raise CheckpointError(f"{twice[0]} is in both {shard} and {entries[twice[0]].path}. Save it again.")
            entries.update(found)
        return cls(path, entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    def sizes(self) -> list[tuple[tuple[int, ...], int]]:
        """Each tensor's shape and bytes, without reading it."""
        return [(entry.shape, entry.nbytes) for entry in self._entries.values()]

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Give each tensor its `new_name`, and drop those for which that is None."""
        entries: dict[str, _Entry] = {}
        for old, entry in self._entries.items():
            name = new_name(old)
            if name in entries:
                raise CheckpointError(f"{entry.path} holds {name} twice, once as {old}. Save the model again.")
            if name is not None:
                entries[name] = entry
        self._entries = entries

    def check(self, name: str, *shape: int | None) -> tuple[int, ...]:
        """The tensor's shape, which must match; None stands for any size."""
        if name not in self._entries:
            raise CheckpointError(f"{self.path} lacks the tensor {name}. Do these weights belong with this config?")
        path, found, *_ = self._entries[name]
        if len(found) != len(shape) or not all(n and m in (None, n) for m, n in zip(shape, found, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                f"In {path}, {name} has shape {list(found)}, where [{wanted}] is needed. "
                "Do these weights belong with this config?"
            )
        return found

    def take(self, name: str, *shape: int | None, integer: bool = False) -> np.ndarray:
        self.check(name, *shape)
        path, _, read, _ = self._entries.pop(name)
        array = read()
        if not jnp.issubdtype(array.dtype, jnp.integer if integer else jnp.floating):
            wanted = "integers" if integer else "floats (quantised weights are not supported)"
            raise CheckpointError(f"In {path}, {name} holds {array.dtype}, not {wanted}.")
        require_finite(path, name, array)
        return array

    def floats(self, name: str, *shape: int | None) -> np.ndarray:
        """As `take`, in float32 at least, for converters that do arithmetic."""
        array = self.take(name, *shape)
        self.dtypes[name] = array.dtype.name
        return array.astype(jnp.promote_types(array.dtype, np.float32), copy=False)

    def finish(self) -> None:
        if self._entries:
            names = list(self._entries)
            listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            raise CheckpointError(
                f"{self._entries[names[0]].path} has tensors that the model has no place for: {listed}. "
                "Its config may be another model's, or it uses a feature that jaxbil does not implement."
            )


def require_finite(path: Path, name: str, array: np.ndarray) -> None:
    """A part at a time, so that a large tensor needs no mask of its own size."""
    parts = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHECKED_AT_ONCE)
    with np.errstate(invalid="ignore"):
        if not all(np.isfinite(part).all() for part in parts):
            raise CheckpointError(
                f"In {path}, {name} holds NaN or infinity. Did training diverge, or did a cast to float16 overflow? "
                "Use an earlier checkpoint, or save it in a wider type."
            )


def _check_count(path: Path, count: int) -> None:
    if count > _MOST_TENSORS:
        raise CheckpointError(f"{path} holds more than {_MOST_TENSORS:,} tensors. Save only those that are needed.")


def _shards(index: Path) -> list[str]:
    shards = sorted(set(map(str, Options.load(index).get("weight_map", dict).values())))
    if strays := [shard for shard in shards if Path(shard).name != shard]:
        raise CheckpointError(f"{index} names the shard {strays[0]!r}, which lies outside its folder.")
    return shards


def _weights_file(source: Source, named: Path | None) -> Path:
    """The one that is `named`, or the index of which it is a shard, or else the first that transformers would take."""
    if named is not None:
        indexes = sorted(named.parent.glob("*.index*.json"))
        return next((index for index in indexes if named.name in _shards(index)), named)
    path = source.require(*_MODEL_FILES)
    index = path.with_name(path.name + ".index.json")
    # Saving in shards leaves an earlier save's single file in place.
    if source.repo is None and index.is_file() and any(map(source.find, set(_shards(index)) - {path.name})):
        raise CheckpointError(
            f"{source} holds both {path.name} and the shards of {index.name}, and one may be left from an earlier "
            "save. Give the path of the one that you mean, or remove the other."
        )
    return path


def embedded_config(path: Path) -> Options | None:
    """The config in the header of a model that was exported as one file, under the name that its file would have."""
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        return None
    check_contents(path)
    header = _open_safetensors(path).metadata() or {}
    for name in ("cfg.json", "config.json"):
        if name in header:
            return Options.parse(path / name, header[name].encode())
    return None


def _open_safetensors(path: Path) -> Any:
    with path.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")
    if LARGEST_JSON < header < path.stat().st_size:
        raise CheckpointError(f"{path} has a header of over {LARGEST_JSON // 10**6} MB. Save only the model's weights.")
    try:
        # Not the default memory map, whose pages would count as a second copy of the model.
        return safetensors.safe_open(path, framework="np", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise unreadable(path, f"its header does not match its {path.stat().st_size:,} bytes ({error})") from error


def _safetensors(path: Path) -> dict[str, _Entry]:
    file = _open_safetensors(path)

    def read(name: str) -> np.ndarray:
        try:
            return file.get_tensor(name)
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise CheckpointError(f"Cannot read {name} in {path}: {error}. Save it as float32 or bfloat16.") from error

    def entry(name: str) -> _Entry:
        header = file.get_slice(name)
        shape = tuple(header.get_shape())
        bits = re.search(r"\d+", header.get_dtype())  # as in BF16; BOOL has none, and takes a byte
        return _Entry(path, shape, functools.partial(read, name), math.prod(shape) * (int(bits[0]) if bits else 8) // 8)

    if not file.keys():
        raise CheckpointError(f"{path} holds no tensors. Download or save it again.")
    _check_count(path, len(file.keys()))
    return {name: entry(name) for name in file.keys()}  # noqa: SIM118


def _npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with open_zip(path, path) as archive:
            _check_count(path, len(archive.infolist()))
            for member in archive.infolist():
                with archive.open(member) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                    shape, _, dtype = header(file)
                    # NumPy would allocate whatever the header claims.
                    if math.prod(shape) * dtype.itemsize > member.file_size:
                        raise ValueError(f"{member.filename} claims the shape {list(shape)}, more than it holds")
                    file.seek(0)
                    arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    except CheckpointError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise unreadable(path, error) from error
    return arrays
