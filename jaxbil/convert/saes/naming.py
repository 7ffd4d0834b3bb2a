"""What a checkpoint's name says where its files are silent."""

import re
from pathlib import PurePath

# Folders that only lay out a release: Gemma Scope's, sparsify's, and those of the Hub's cache.
_LAYOUT = re.compile(r"layer_\d+|width_\w+|average_l0_\d+|canonical|(layers|h)\.\d+(\.\w+)?|snapshots|[0-9a-f]{40}")
_GEMMA_TRANSCODERS = re.compile(r"gemma-scope-.*-transcoders")


def names_a_transcoder(file: PurePath) -> bool:
    """Whether the file or its release is called a transcoder.

    The release is the nearest folder that is no mere layout. One further up, such as a project's, may hold SAEs too.
    """
    *folders, name = (part.lower() for part in file.parts)
    release = next((folder for folder in reversed(folders) if not _LAYOUT.fullmatch(folder)), "")
    return "transcoder" in name or "transcoder" in release or any(map(_GEMMA_TRANSCODERS.search, folders))
