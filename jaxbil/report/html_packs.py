"""Named groups of arrays as scripts, which a browser may load from a file where it may not fetch one."""

import base64
import json
import zlib
from collections.abc import Mapping

import numpy as np

FOLDER = "explorer"  # beside the page

_ALIGNMENT = 4  # a typed array starts at a multiple of its element's size
_INTEGERS = (np.int8, np.int16, np.int32)


def script(name: str, arrays: Mapping[str, np.ndarray]) -> str:
    """templates/explorer/packs.js reads it."""
    layout = {}
    content = bytearray()
    for key, array in arrays.items():
        array = _narrowed(np.asarray(array))
        layout[key] = {"type": array.dtype.name, "shape": array.shape, "offset": len(content)}
        content += array.tobytes()
        content += bytes(-len(content) % _ALIGNMENT)
    pack = {"layout": layout, "content": base64.b64encode(zlib.compress(content, 3)).decode()}
    return f"(window.packs ??= {{}})[{json.dumps(name)}] = {json.dumps(pack)};\n"


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Little-endian float32, or the smallest integers that hold the values."""
    if array.dtype.kind == "f":
        return array.astype("<f4")
    largest = np.abs(array.astype(np.int64)).max(initial=0)
    kind = next((kind for kind in _INTEGERS if largest <= np.iinfo(kind).max), np.float32)
    return array.astype(np.dtype(kind).newbyteorder("<"))
