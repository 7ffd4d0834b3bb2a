"""Image files in a folder per class."""

import contextlib
import re
import struct
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jaxbil.classifiers.datasets.assemble import Examples, RawSplit, split_paths
from jaxbil.errors import DataError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.data_files import (
    HELD_OUT,
    TRAINING,
    beside,
    best_named,
    is_hidden,
    is_paperwork,
    listed,
    visible_files,
)

_SUFFIXES = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[gp]m|avif|heic)")
_ANNOTATIONS = (".txt", ".json", ".jsonl", ".xml", ".xmp", ".csv", ".tsv", ".md")  # which hold no image
_LONGEST_SIDE = 64
_DEEP_MODES = {"I;16": "16-bit", "I": "32-bit", "F": "floating-point"}  # by how Pillow's name starts
_LARGEST_CONTRAST = 8  # between the brightest pixels of two kinds of image


class _Header(NamedTuple):
    """What is known of an image before it is decoded. `size` is its upright width and height."""

    size: tuple[int, int]
    depth: str


def read(folder: Path, size: int | None) -> Examples:
    """`folder/class/image`, or that under `train` and `test`."""
    roots = _split_folders(folder)
    _check_classes(roots[0])
    by_split = [_labelled_files(root) for root in roots]
    headers = {path: _header(path) for files in by_split for path, _ in files}
    shapes = Counter(headers[path].size for path, _ in by_split[0])
    shape, notes = common_shape(shapes, size, len(headers))
    stacks = [np.stack([resized(_upright(path), shape) for path, _ in files]) for files in by_split]
    _check_depths(headers, stacks)
    if all((stack == stack[..., :1]).all() for stack in stacks):
        stacks = [stack[..., 0] for stack in stacks]
    used = {*roots, *(path for root in roots for path in _subfolders(root).values())}
    if unused := sorted(path for place in {folder, *roots} for path in beside(place, used)):
        notes.append(f"Outside its class folders, {listed(unused, folder)} were left out.")
    splits = [
        RawSplit(stack, [name for _, name in files], str(root))
        for stack, files, root in zip(stacks, by_split, roots, strict=True)
    ]
    return Examples(splits, notes=notes)


def image_files(folder: Path) -> list[Path]:
    return list(filter(_is_image, visible_files(folder)))


def common_shape(shapes: Counter[tuple[int, int]], size: int | None, count: int) -> tuple[tuple[int, int], list[str]]:
    """The commonest (width, height), scaled to a longest side of `size` or at most 64, and a note if any changes."""
    width, height = shapes.most_common(1)[0][0]
    factor = (size or min(_LONGEST_SIDE, max(width, height))) / max(width, height)
    shape = max(1, round(width * factor)), max(1, round(height * factor))
    require_memory(30 * count * shape[0] * shape[1], f"Holding {count:,} images", "Lower image_size.")
    note = f"Its images were resized to {shape[0]} x {shape[1]} pixels; image_size sets the longer side."
    return shape, [note] if set(shapes) != {shape} else []


def resized(image: Image.Image, shape: tuple[int, int]) -> np.ndarray:
    """RGB, with anything transparent on white. An image of more than 8 bits keeps its finer values."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255
        values = np.asarray(image, np.float32) / (257 if image.mode.startswith("I;16") else 1)
        return np.asarray(Image.fromarray(values).resize(shape, Image.Resampling.BILINEAR))[..., None].repeat(3, -1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize(shape, Image.Resampling.BILINEAR))


def _subfolders(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.iterdir()) if path.is_dir() and not is_hidden(path.name)}


def _split_folders(folder: Path) -> list[Path]:
    """The training folder, and the test folder if there is one."""
    # A split has folders inside it; a class that happens to be called "train" has images.
    names = [name for name, path in _subfolders(folder).items() if _subfolders(path)]
    train = best_named(names, TRAINING)
    if not train:
        return [folder]
    return split_paths(folder, train, best_named([name for name in names if name != train[0]], HELD_OUT))


def _check_classes(root: Path) -> None:
    """Refuse folders that are one level above the classes, or are splits without classes."""
    classes = _subfolders(root)
    inner = [set(_subfolders(path)) for path in classes.values()]
    if inner and inner[0] and inner.count(inner[0]) == len(inner):
        raise DataError(
            f"Every folder in {root} holds the folders {', '.join(sorted(inner[0])[:5])}. "
            "If those are the classes, give the folder just above them, or call the splits train and test."
        )
    names = [name.lower() for name in classes]
    if set(names) & set(TRAINING) and set(names) & set(HELD_OUT) and set(names) <= {*TRAINING, *HELD_OUT}:
        raise DataError(
            f"The folders {', '.join(classes)} in {root} are named as splits, but have no folder per class. "
            f"Sort the images as in {root / 'train' / 'cat' / '1.png'}."
        )


def _labelled_files(root: Path) -> list[tuple[Path, str]]:
    found = [(path, name) for name, folder in _subfolders(root).items() for path in visible_files(folder)]
    others = [path for path, _ in found if not _is_image(path) and not is_paperwork(path)]
    if unread := [path for path in others if path.suffix.lower() not in _ANNOTATIONS]:
        raise DataError(
            f"The class folders in {root} hold {listed(unread, root)}, which cannot be read as images. Save them as "
            "PNG or JPEG, or move them out."
        )
    files = [(path, name) for path, name in found if _is_image(path)]
    if not files:
        raise DataError(f"{root} has no images in a folder per class. Sort them as in {root / 'cat' / '1.png'}.")
    return files


def _check_depths(headers: Mapping[Path, _Header], stacks: Sequence[np.ndarray]) -> None:
    """Images of different depths may have different whites, such as 1 and 255, which would turn some black."""
    peaks = np.concatenate([stack.max((1, 2, 3)) for stack in stacks]).tolist()
    brightest: dict[str, tuple[float, Path]] = {}  # by depth
    for (path, header), peak in zip(headers.items(), peaks, strict=True):
        if peak > brightest.get(header.depth, (0, path))[0]:
            brightest[header.depth] = (peak, path)
    if len(brightest) < 2:
        return
    low, dark = min(brightest.values())
    high, bright = max(brightest.values())
    if high > _LARGEST_CONTRAST * low:
        raise DataError(
            f"{dark} is {headers[dark].depth} and {bright} is {headers[bright].depth}, and images of the first kind "
            f"would be {high / low:.0f} times darker. Save all the images with one depth and one range of values."
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name instead of a file, Pillow maps a plain TIFF into memory, and scrambles one that lies sideways.
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            path.open("rb") as file,
            Image.open(file) as image,
        ):
            yield image
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise DataError(
            f"The image {path} has more than {Image.MAX_IMAGE_PIXELS:,} pixels, which is the limit. Scale it down."
        ) from error
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(
            f"Cannot read the image {path}: {cause}. Save it again as PNG or JPEG, or remove it."
        ) from error


def _upright(path: Path) -> Image.Image:
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


def _header(path: Path) -> _Header:
    with _opened(path) as image:
        depth = next((name for mode, name in _DEEP_MODES.items() if image.mode.startswith(mode)), "8-bit")
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        if sideways and image.format != "TIFF":  # Pillow gives a TIFF's size upright already
            return _Header((image.height, image.width), depth)
        return _Header(image.size, depth)


def _is_image(path: Path) -> bool:
    return bool(_SUFFIXES.fullmatch(path.suffix.lower()))
