import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

from jaxbil.runtime import backends
from jaxbil.storage.stage import Stage
from jaxbil.study import measuring


class Sums(NamedTuple):
    total: np.ndarray


@pytest.mark.parametrize(("budget", "sizes"), [(10_000, [5, 2]), (12 + 300, [3, 2]), (1, [1, 1])])
def test_an_accelerator_takes_as_many_members_as_fit_beside_the_data(budget, sizes, monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: dataclasses.replace(backends.CPU, is_host=False))
    compiled = []
    over_rows = measuring.over_rows
    monkeypatch.setattr(measuring, "over_rows", lambda f, w: compiled.append(len(w["w"])) or over_rows(f, w))
    members = {seed: {"w": np.full((1 + (seed % 3 == 1), 3), seed, np.float32)} for seed in range(7)}

    found = measuring.in_chunks(lambda w, x: w["w"] @ x, members, np.ones(3, np.float32), lambda _: 100, budget)
    assert {seed: row.tolist() for seed, row in found} == {
        seed: [3 * seed] * len(members[seed]["w"]) for seed in members
    }
    assert compiled == sizes


def test_a_record_is_computed_once_for_each_name_unless_its_stage_is_damaged(tmp_path):
    asked = []

    def measured(names):
        def compute(keys):
            asked.append(keys)
            return ((key, Sums(np.arange(len(names[key])))) for key in keys)

        found = measuring.once_each(Stage(tmp_path / "stage"), Sums, names, compute)
        return {key: record.total.tolist() for key, record in found.items()}

    assert measured({0: "a", 1: "bb"}) == {0: [0], 1: [0, 1]}
    assert measured({0: "ccc", 1: "a", 2: "bb"}) == {0: [0, 1, 2], 1: [0], 2: [0, 1]}
    assert measured({5: "bb"}) == {5: [0, 1]}
    assert asked == [[0, 1], [0]]
    for manifest in tmp_path.glob("stage/*/checkpoint.json"):
        manifest.write_text("")
    assert measured({5: "bb"}) == {5: [0, 1]}
    assert asked[2:] == [[5]]
