"""What a finished language run of format 1 holds only in its results, saved as the stages of its seeds."""

import functools

from jaxbil.language.circuits.eigenpairs import seed_stages
from jaxbil.language.circuits.migration import adopt_checks, adopt_features, earlier_run
from jaxbil.language.training.study_measure import LOSS_STAGE, SAE_TRAINING_STAGE, SAETraining, ValidationLoss
from jaxbil.storage.workspace import Workspace


def adopt_stages(workspace: Workspace) -> None:
    if (runs := earlier_run(workspace)) is None:
        return
    finished = runs.table[~runs.table["diverged"]]
    for _, row in finished.iterrows():
        stages = seed_stages(workspace.stages, int(row["seed"]))
        adopt_checks(row, stages)
        (stages / LOSS_STAGE).once(ValidationLoss, functools.partial(ValidationLoss, float(row["loss"])))

    shown = seed_stages(workspace.stages, int(finished["seed"].iloc[0]))
    adopt_features(runs, shown)
    (shown / SAE_TRAINING_STAGE).once(SAETraining, lambda: runs.record(SAETraining))
