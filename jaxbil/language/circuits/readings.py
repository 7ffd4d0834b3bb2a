"""What a reader is shown of the first directions: words and passages at both ends, and the neurons behind each pair."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import DIRECTION_VIEWS, WEIGHTS
from jaxbil.language.circuits.extremes import EIGENVECTORS, Most, WordMeans, extremes
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.positions import LAST
from jaxbil.language.circuits.record import ENDS, FIRST_EIGENVECTOR, MOST_OUTPUTS, SpeltExtremes
from jaxbil.language.circuits.sample import NOTHING
from jaxbil.language.circuits.site import carriers
from jaxbil.language.circuits.statistics import Evidence
from jaxbil.language.circuits.tally import BEFORE, NO_TOKEN
from jaxbil.language.text.characters import around
from jaxbil.language.text.tokens import spellings

_AT_EACH_END = Most(words=10, passages=5, candidates=64, occurrences=FEWEST_TOKENS)


def readings(found: Evidence) -> tuple[SpeltExtremes, pd.DataFrame]:
    """The `extremes` and the `carriers` of a `CircuitAnalysis`."""
    features = range(min(MOST_OUTPUTS, found.site.form.n_outputs))
    words, passages = (
        [row for one in side for row in one] for side in zip(*(_ends(found, one) for one in features), strict=True)
    )
    keys = ["feature", "view", "signal", "end"]
    spelt = SpeltExtremes(
        pd.DataFrame(words, columns=[*keys, "token", "mean", "word"]),
        pd.DataFrame(passages, columns=[*keys, "value", "before", "word", "after"]),
    )
    columns = ["feature", "view", "pair", "value", "neuron", "share"]
    return spelt, pd.DataFrame(_carriers(found, features), columns=columns)


def _ends(found: Evidence, feature: int) -> tuple[list[tuple], list[tuple]]:
    """One output's rows of both tables."""
    site, sample, views = found.site, found.sample, found.views
    assert sample is not None and views is not None and isinstance(site.mlp, FittedForm)
    tokens = sample.tokens
    words: list[tuple] = []
    passages: list[tuple] = []
    if not len(firings := sample.of_output(feature)):
        return words, passages

    among = tokens.outputs.token[firings]
    x = tokens.x[among]
    linear = tokens.scale[among] * site.mlp.linear_output(np.asarray(site.raw_readout[feature]), x)
    own = np.column_stack([tokens.true[firings], linear])
    vectors = views.vectors[feature, : len(DIRECTION_VIEWS), :EIGENVECTORS]
    # A pair's term grows with the distance from the fit's mean input, whichever positions count.
    along = (x - views.centre) @ vectors.reshape(-1, x.shape[1]).T
    signals = np.hstack([own - own.mean(0), along]).astype(np.float64)
    names = [("", signal) for signal in range(FIRST_EIGENVECTOR)]
    names += [(view, FIRST_EIGENVECTOR + pair) for view in DIRECTION_VIEWS for pair in range(vectors.shape[1])]
    is_last = site.positions.kind == LAST  # as of prompts, which often end alike
    most = _AT_EACH_END._replace(last_tokens=BEFORE + 1) if is_last else _AT_EACH_END
    ends = extremes(signals.T, among, WordMeans.of(tokens.window[among, BEFORE], signals), tokens.window, most)

    for place in map(tuple, np.argwhere(ends.tokens != NO_TOKEN)):
        [word] = spellings(site.lm.tokenizer, [token := ends.tokens[place]])
        words.append((feature, *names[place[0]], ENDS[place[1]], token, ends.means[place], word))
    for place in map(tuple, np.argwhere(ends.passages != NOTHING)):
        inside = (window := tokens.window[ends.passages[place]]) != NO_TOKEN
        parts = around(spellings(site.lm.tokenizer, window[inside]), int(inside[:BEFORE].sum()))
        passages.append((feature, *names[place[0]], ENDS[place[1]], ends.positions[place], *parts))
    return words, passages


def _carriers(found: Evidence, features: range) -> Iterator[tuple]:
    """For the weights, a value is the eigenvalue itself. Otherwise it is the weight at the first rank that has it."""
    assert found.views is not None
    of_output = carriers(found.site)
    for feature in features:
        for view in DIRECTION_VIEWS:
            for pair in range(min(EIGENVECTORS, found.eigenpairs.spectrum.k)):
                pairs = found.views.pairs(feature, view, max(2, pair + 1))
                value = found.eigenpairs.spectrum.values[feature, pair] if view == WEIGHTS else pairs.values[pair]
                [neurons], [shares] = of_output(feature, pairs.duals[pair, None])
                yield from ((feature, view, pair, float(value), *one) for one in zip(neurons, shares, strict=True))
