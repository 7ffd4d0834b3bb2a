"""The child process through which a lead that is not process 0 writes."""

import os

import pytest

from jaxbil.runtime import child_process
from jaxbil.runtime.child_process import call_outside_cluster


def test_one_child_serves_every_call_and_is_replaced_if_it_dies(tmp_path):
    call_outside_cluster(os.mkdir, tmp_path / "first")
    child = child_process._child()
    call_outside_cluster(print, "what a library prints is no answer")
    with pytest.raises(FileExistsError):
        call_outside_cluster(os.mkdir, tmp_path / "first")
    assert child_process._child() is child

    with pytest.raises(OSError, match="ended with status 3"):
        call_outside_cluster(os._exit, 3)
    call_outside_cluster(os.mkdir, tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]  # noqa: PTH208

    child = child_process._child()
    child_process._child.cache_clear()
    child.communicate(timeout=60)  # closes the pipe, as the parent's end does
    assert child.returncode == 0
