"""What a finished language run of format 1 holds only in its results, saved as the stages of its seeds."""

import functools

from jaxbil.experiments.circuits.format_1 import adopt_checks, adopt_features, earlier_run
from jaxbil.experiments.circuits.spectra import seed_stages
from jaxbil.experiments.language.measure import LOSS_STAGE, SAE_TRAINING_STAGE, SAETraining, ValidationLoss
from jaxbil.workspace.writer import Workspace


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
