"""Going on with a run that an earlier jaxbil stored.

A run of format 1 keeps some long results only in its finished files. Saved as stages, they can be reused.
"""

import jax

from jaxbil.language import outliers
from jaxbil.language.circuits.pipeline import (
    FAITHFULNESS_STAGE,
    LIMITS_STAGE,
    TALLY_STAGE,
)
from jaxbil.language.circuits.tally import TallyState
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import ForwardPass, first_rows
from jaxbil.language.text.tokens import batches
from jaxbil.storage.stage import Stage


def is_counted_by_size(stages: Stage) -> bool:
    """Also true of an analysis that has counted nothing yet."""
    names = stages.names()
    return LIMITS_STAGE in names or not {FAITHFULNESS_STAGE, TALLY_STAGE}.intersection(names)


def counts_alike(stages: Stage, lm: Transformer, layer: int, context: int, text: AnalysedText) -> bool:
    """Whether the stages of an exact analysis counted the tokens that count now. Only earlier ones cost a pass."""
    if is_counted_by_size(stages):
        return True
    done, tally = (stages / TALLY_STAGE).latest_record(TallyState) or (0, None)
    reader = ForwardPass(lm)
    limits = reader.limits(first_rows(text.stream(), lm, context), layer)
    tokens = 0
    for batch in batches(text.stream(), lm.tokenizer, context, outliers.TOKENS, multiple=jax.local_device_count()):
        if (reader.counted_in(batch, layer, limits)[0] != batch.counted.ravel()).any():
            return False
        tokens += batch.counted[: max(0, done - batch.first_document)].sum()
    return tally is None or tokens == tally.tokens[0]
