"""The results of earlier formats, as today's. The files stay as they are."""

import dataclasses
from typing import Any

from jaxbil.study.models import EXTERNAL, StoredModel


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
