"""Runs of earlier formats, as today's. Their files stay as they are, and everything here goes by stored names."""

import dataclasses
import math
from typing import Any

from jaxbil.storage.stage import Stage
from jaxbil.storage.store import Arrays
from jaxbil.study.models import EXTERNAL, StoredModel

WITHOUT_STAGES = ("circuits", "language")  # the studies of format 1 that need `save_as_stages`
_CHECKS = ("eigenpair_error", "unexplained_out", "unexplained_in", "lost_through_input", "r_through_input")


def upgraded(results: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has at most one cohort, and names one kind of model for all rows."""
    if results.get("format_version") != 1:
        return results
    rows = results["runs"]
    has_sweep = results["model"]["kind"] != EXTERNAL
    return {
        **results,
        "cohorts": [{"step": results["steps"], "places": list(range(len(rows)))}] if has_sweep else [],
        "models": [dataclasses.asdict(_model_of(row, results["model"])) for row in rows],
    }


def _model_of(row: dict[str, Any], model: dict[str, Any]) -> StoredModel:
    kind = model["kind"]
    if kind == "transformer":
        return StoredModel(kind, folder=f"models/seed-{row['seed']}/transformer")
    if (kind == "cp" and row["variant"] == "dense") or (kind == "boolean" and row["model"] == "bilinear"):
        return StoredModel("bilinear_mlp")
    if kind == "bilinear_mlp":
        return StoredModel(kind, {key: value for key, value in model.items() if key != "kind"})
    return StoredModel(kind)


def save_as_stages(results: dict[str, Any], arrays: Arrays, stages: Stage) -> None:
    """A circuit analysis of format 1 keeps some long results only in its finished files. As stages, they are reused."""

    def save(stage: Stage, record: dict[str, Any]) -> None:
        if not stage.steps():
            stage.save_record(record)

    def table(name: str) -> Arrays:
        return {key: column for key, column in arrays.items() if key.startswith(f"table/{name}/")}

    is_language = results["experiment"] == "language"
    for place, row in enumerate(row for row in results["runs"] if not row.get("diverged")):
        of_model = stages / f"seed-{row['seed']}" if is_language else stages
        save(of_model / "faithfulness", {name: math.nan if row[name] is None else row[name] for name in _CHECKS})
        if is_language:
            save(of_model / "loss", {"loss": row["loss"]})
        if place == 0:  # the arrays are of this one alone
            save(of_model / "features", table("features"))
            if is_language:
                save(of_model / "sae-training", table("sae_training"))
