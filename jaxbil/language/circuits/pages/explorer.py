"""The data behind the feature explorer, which report/templates/explorer draws."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.language.circuits import columns
from jaxbil.language.circuits.columns import COVERED_BY_INPUTS, R_FIT, R_LINEAR, r_column
from jaxbil.language.circuits.extremes import EIGENVALUES, EIGENVECTORS
from jaxbil.language.circuits.outputs import STRONGEST_SHARE
from jaxbil.language.circuits.pages.verdict import finding
from jaxbil.language.circuits.profiles import QUANTILES, Activity, Commonest, Drivers, share
from jaxbil.language.circuits.record import CircuitAnalysis, TopContexts
from jaxbil.language.circuits.sample import NOTHING
from jaxbil.language.circuits.tally import BEFORE
from jaxbil.language.text.characters import as_written, is_partial
from jaxbil.report.page import Explorer
from jaxbil.storage import records

_CHUNK = 256  # features in a pack
_SEARCHED_LOGITS = 3


PREDICTIONS = {
    columns.HELD_OUT_R_WEIGHTS: "Rank 2, from the weights alone",
    **{columns.own_metric_column(rank): f"Rank {rank}, in its own metric" for rank in columns.OWN_RANKS},
    columns.HELD_OUT_R_TANGENT: "Baseline: the tangent at its mean input",
    columns.HELD_OUT_R_LINEAR: "Baseline: the MLP's best linear map",
    columns.HELD_OUT_R_REGRESSION: "Baseline: a linear regression on its own tokens",
}
# The columns that score rank 2 in each view. A tie goes to the first, which needs no text.
_R_OF_VIEWS = {columns.WEIGHTS: columns.HELD_OUT_R_WEIGHTS, columns.OWN: columns.own_metric_column(2)}
_SHARES_OF_VIEWS = {view: columns.share_column(2, view) for view in columns.FEATURE_VIEWS}
_BEST_SHARE = columns.share_column(2)
_RANDOM_SHARE = columns.share_column(2, columns.RANDOM)


class _Column(NamedTuple):
    """One by which the list sorts: its `title` in the menu, and its `heading` above the values."""

    title: str
    heading: str
    is_percent: bool = False
    is_best_at_one: bool = False


_COLUMNS = {
    "feature": _Column("number", "No."),
    "count": _Column("active tokens", "Tokens"),
    "peak": _Column("top activation", "Top"),
    "strength": _Column("strength, |λ1| + |λ2|", "Strength"),
    "lambda_1": _Column("λ1", "λ1"),
    "lambda_2": _Column("λ2", "λ2"),
    "and_score": _Column("AND score", "AND"),
    "product_score": _Column("product score", "Product"),
    _BEST_SHARE: _Column("nonlinear share, best view", "Share", is_percent=True),
    _SHARES_OF_VIEWS[columns.WEIGHTS]: _Column("nonlinear share, weights", "Share", is_percent=True),
    _SHARES_OF_VIEWS[columns.OWN]: _Column("nonlinear share, own metric", "Share", is_percent=True),
    _RANDOM_SHARE: _Column("nonlinear share, random", "Share", is_percent=True),
    r_column(1): _Column("r at rank 1, weights", "r"),
    r_column(2): _Column("r at rank 2, weights", "r"),
    columns.own_metric_column(2): _Column("r at rank 2, own metric", "r"),
    R_LINEAR: _Column("r of the linear map", "r"),
    R_FIT: _Column("r of the whole fit", "r"),
    COVERED_BY_INPUTS: _Column("inputs' share, nearest 100%", "Share", is_percent=True, is_best_at_one=True),
}

Arrays = dict[str, np.ndarray]

_WORDS = 3
_FEW = 0.25  # a word with less than this share of the first one's firings is left out
_CLEARLY_MORE = 2  # times the firings must be explained by the token before, for the label to name that one


def explorer(analysis: CircuitAnalysis, tokens: int, sections: Sequence[str] = ()) -> Explorer:
    """`tokens` is the number that the run read. The first outputs may have `sections`, which it does not repeat."""
    profiles = analysis.profiles
    words = _Words(analysis)
    packs: dict[str, Arrays] = {"passages": {}}
    if profiles is not None:
        packs["passages"]["windows"] = words.joined(words.of_tokens(profiles.windows), np.zeros(profiles.windows.shape))
    sides = {}
    for side in ("out",) if analysis.contexts_in is None else ("out", "in"):
        arrays = _arrays(analysis, side, words)
        table = _table(analysis, side, arrays)
        packs[f"list-{side}"] = {"columns": table.to_numpy(np.float32), **_searched(arrays)}
        packs.update(_chunks(analysis, side, arrays))
        sides[side] = _about_side(analysis, side, table)
    without_section = analysis.features["feature"][len(sections) :] if analysis.has_directions else ()
    return Explorer(
        {
            "sides": sides,
            "sections": list(sections),
            "findings": {feature: finding(analysis, feature) for feature in without_section},
            "words": list(words.numbers),
            "circuits": {row.feature: _circuit(analysis, row) for row in analysis.leading.itertuples()},
            "scores": _score_rows(analysis),
            "views": list(_R_OF_VIEWS),
            "tokens": tokens,
            "hasProfiles": profiles is not None,
            "hasFit": analysis.is_fitted,
            "ownIsCentred": profiles is not None and bool(profiles.own_is_centred),
            "chunk": _CHUNK,
            "before": BEFORE,
            "quantiles": QUANTILES,
            "eigenvectors": EIGENVECTORS,
            "strongestShare": STRONGEST_SHARE,
        },
        packs,
    )


class _Words:
    """`numbers` has the spellings of the contexts and the profiles together. The first is empty, and means no token."""

    def __init__(self, analysis: CircuitAnalysis) -> None:
        profiles = analysis.profiles
        spellings = analysis.words if profiles is None else np.concatenate([analysis.words, profiles.words])
        distinct, places = np.unique(spellings, return_inverse=True)
        self._spellings = distinct.tolist()
        self._is_partial = np.array(list(map(is_partial, self._spellings)))
        self.numbers = {word: number for number, word in enumerate(self._spellings)}
        self.of_contexts, of_profiles = np.split(places.astype(np.int32), [len(analysis.words)])
        self._of_tokens = _lookup(np.zeros(0, int) if profiles is None else profiles.tokens, of_profiles, 0)

    def of_tokens(self, tokens: np.ndarray) -> np.ndarray:
        return self._of_tokens[tokens]

    def joined(self, windows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The windows' words, with each split character whole: on the marked token, or else on its most active one."""
        windows = windows.copy()
        for place in map(tuple, np.argwhere(self._is_partial[windows].any(-1))):
            weights = values[place].tolist()
            weights[BEFORE] = math.inf
            parts = as_written([self._spellings[word] for word in windows[place].tolist()], weights)
            windows[place] = [self.numbers.setdefault(part, len(self.numbers)) for part in parts]
        return windows


def _lookup(keys: np.ndarray, values: np.ndarray, missing: int) -> np.ndarray:
    """A table to index by the keys. Its last entry, which -1 finds, is `missing`."""
    table = np.full(keys.max(initial=0) + 2, missing, np.int32)
    table[keys] = values
    return table


def _arrays(analysis: CircuitAnalysis, side: str, words: _Words) -> Arrays:
    """Each has a row for every feature. Tokens index the words, and passages the rows of their pack."""
    contexts = analysis.contexts_out if side == "out" else analysis.contexts_in
    assert contexts is not None
    windows = words.joined(words.of_contexts[contexts.tokens], contexts.values)
    arrays = {"contexts_tokens": windows, "contexts_values": contexts.values}
    if side == "out":
        arrays.update(count=analysis.features["count"].to_numpy(), weights_values=analysis.values[:, :EIGENVALUES])
    if (profiles := analysis.profiles) is None:
        return arrays

    if side == "out":
        described = {**records.to_arrays(profiles.outputs), **records.to_arrays(profiles.logits, "logits")}
        arrays.update(_view_scores(analysis.features, profiles.outputs.r))
    else:
        described = records.to_arrays(profiles.inputs)
    passage_rows = _lookup(profiles.passages, np.arange(len(profiles.passages)), NOTHING)
    for name, array in described.items():
        if name.endswith("_tokens"):
            array = words.of_tokens(array)
        arrays[name] = passage_rows[array] if name.endswith("_passages") else array
    return arrays


def _score_rows(analysis: CircuitAnalysis) -> list[dict[str, Any]]:
    """For each prediction: the place of its `r` in a profile, and the `view` that it scores, if any."""
    views = {column: view for view, column in _R_OF_VIEWS.items()}
    return [
        {"title": title, "r": columns.HELD_OUT_COLUMNS.index(column), "view": views.get(column)}
        for column, title in predictions(analysis).items()
    ]


def _view_scores(features: pd.DataFrame, r: np.ndarray) -> Arrays:
    """Each feature's scores by view, and the place of its `best_view`.

    The nonlinear shares decide where it has them, which is `by_share`, and else the held-out r does.
    """
    r = r[:, [columns.HELD_OUT_COLUMNS.index(column) for column in _R_OF_VIEWS.values()]]
    shares = features.reindex(columns=list(_SHARES_OF_VIEWS.values())).to_numpy(float)
    by_share = np.isfinite(shares).any(1) & ("label" not in features)  # a direction's shares are of other views
    scores = np.where(by_share[:, None], shares, r)
    arrays = {"view_r": r, "by_share": by_share, "best_view": np.where(np.isfinite(scores), scores, -np.inf).argmax(1)}
    if by_share.any():
        arrays.update(view_shares=shares, random_share=features.reindex(columns=[_RANDOM_SHARE]).to_numpy(float)[:, 0])
    return arrays


def _table(analysis: CircuitAnalysis, side: str, arrays: Arrays) -> pd.DataFrame:
    """The columns by which the list sorts."""
    table = pd.DataFrame({"peak": arrays["contexts_values"][:, 0, BEFORE]}).reset_index(names="feature")
    if side == "out":
        table = table.merge(analysis.features)
        if analysis.has_directions:  # a count says nothing of one, and its contexts hold no peak below zero
            table = table.drop(columns="count").assign(peak=table["peak"].where(table["peak"] > 0))
    elif "count" in arrays:
        table["count"] = arrays["count"]
    return table[[column for column in _COLUMNS if column in table]]


def _about_side(analysis: CircuitAnalysis, side: str, table: pd.DataFrame) -> dict[str, Any]:
    """The list opens sorted by its `firstColumn`. Sorted by number, it shows the `mainColumn` beside each."""
    names = analysis.features["label"].tolist() if side == "out" and analysis.has_directions else None
    main = next(column for column in ("strength", "count", "peak") if column in table)
    known = {**_COLUMNS, "peak": _Column("highest value", "Highest")} if names else _COLUMNS
    return {
        "names": names,
        "labels": side_labels(analysis, side),
        "columns": [known[column]._asdict() for column in table],
        "mainColumn": table.columns.get_loc(main),
        "firstColumn": table.columns.get_loc("feature" if names else main),
    }


def _searched(arrays: Arrays) -> Arrays:
    peaks = {"peaks": arrays["contexts_tokens"][..., BEFORE]}
    if "logits_tokens" not in arrays:
        return peaks
    return {
        **peaks,
        "fires_on": arrays["activity_fires_on_tokens"],
        "shares": arrays["activity_fires_on_shares"],
        "raises": arrays["logits_tokens"][:, 0, :_SEARCHED_LOGITS],
    }


def _chunks(analysis: CircuitAnalysis, side: str, arrays: Arrays) -> dict[str, Arrays]:
    drivers = None if side == "out" or analysis.profiles is None else analysis.profiles.outputs.drivers
    links = None if drivers is None else _links(drivers)
    chunks = {}
    for number, start in enumerate(range(0, len(arrays["contexts_values"]), _CHUNK)):
        chunk = {name: array[start : start + _CHUNK] for name, array in arrays.items()}
        if links is not None:
            starts = links["input"].searchsorted(np.arange(start, start + _CHUNK + 1))
            chunk["drives"] = links[["output", "share"]].iloc[starts[0] : starts[-1]].to_numpy(np.float32)
            chunk["drive_starts"] = starts - starts[0]
        chunks[f"{side}-{number}"] = chunk
    return chunks


def _links(drivers: Drivers) -> pd.DataFrame:
    """By `input`: each `output` that lists it, and its `share` there, or else its part of the listed pairs."""

    def rows(inputs: np.ndarray, terms: np.ndarray) -> pd.DataFrame:
        output, place = np.nonzero(inputs != NOTHING)
        shares = share(terms[output, place], drivers.rise[output])
        return pd.DataFrame({"input": inputs[output, place], "output": output, "share": shares})

    keys = ["input", "output"]
    halves = drivers.pair_terms / np.where(drivers.second == NOTHING, 1, 2)
    in_pairs = rows(np.hstack([drivers.first, drivers.second]), np.hstack([halves, halves]))
    in_pairs = in_pairs.groupby(keys, as_index=False).sum(min_count=1)
    links = pd.concat([rows(drivers.inputs, drivers.input_terms), in_pairs]).drop_duplicates(keys)
    return links.iloc[np.lexsort((-links["share"].abs(), links["input"]))]


def _circuit(analysis: CircuitAnalysis, leader: Any) -> dict[str, Any]:
    circuit = analysis.circuit(leader.feature)
    covered = getattr(leader, "covered", math.nan)
    return {
        "inputs": circuit.inputs[["input", "cluster"]].to_numpy(int).tolist(),
        "matrix": circuit.matrix.ravel().tolist(),
        "related": list(circuit.related[["other", "cosine"]].itertuples(index=False)),
        "covered": covered if math.isfinite(covered) else None,
    }


def labels(activity: Activity, spelling: Mapping[int, str]) -> list[str]:
    """Such as "not 62%, never 21%", or "tokens after the 90%". The shares are of the feature's active tokens."""
    result = []
    for on, after in zip(_rows(activity.fires_on), _rows(activity.fires_after), strict=True):
        if after.shares[:_WORDS].sum() > _CLEARLY_MORE * on.shares[:_WORDS].sum():
            result.append(f"tokens after {_listed(after, spelling)}")
        else:
            result.append(_listed(on, spelling))
    return result


def side_labels(analysis: CircuitAnalysis, side: str) -> list[str]:
    """Of the "out" or the "in" features. A run without profiles knows only where they peak."""
    if (profiles := analysis.profiles) is not None:
        described = profiles.outputs if side == "out" else profiles.inputs
        assert described is not None
        return labels(described.activity, profiles.spelling)
    contexts = analysis.contexts_out if side == "out" else analysis.contexts_in
    assert contexts is not None
    return _peak_words(contexts, analysis.words)


def labelled_features(analysis: CircuitAnalysis) -> pd.DataFrame:
    """For features.csv. The run's own table has no such column, so that users can average it."""
    if analysis.profiles is None:
        return analysis.features
    return analysis.features.assign(fires_on=side_labels(analysis, "out"))


def words_of(label: str) -> str:
    """A label without its quotation marks and shares, for a figure.

    >>> words_of("“not” 62%, “,” 21%")
    'not ,'
    """
    return re.sub(r"“(.+?)”(?: \d+%)?,?", r"\1", label).removeprefix("tokens ")


def visible(word: str) -> str:
    """A token without its leading space. White space alone is drawn."""
    word = word.replace("\n", "↵")
    return word.strip() or word.replace(" ", "␣").replace("\t", "⇥") or "∅"


def _rows(commonest: Commonest) -> list[Commonest]:
    return list(map(Commonest, *commonest))


def _listed(commonest: Commonest, spelling: Mapping[int, str]) -> str:
    shares = commonest.shares[:_WORDS].tolist()
    return ", ".join(
        f"“{visible(spelling[token])}” {share:.0%}"
        for token, share in zip(commonest.tokens.tolist(), shares, strict=False)
        if share > _FEW * shares[0]
    )


def _peak_words(contexts: TopContexts, words: np.ndarray) -> list[str]:
    spelt = list(map(visible, words.tolist()))
    result = []
    for peaks in contexts.tokens[..., BEFORE].tolist():
        counts = Counter(spelt[token] for token in peaks if token)
        result.append(", ".join(f"“{word}”" for word, _ in counts.most_common(_WORDS)))
    return result


def predictions(analysis: CircuitAnalysis) -> dict[str, str]:
    """The title of each score. It names any linear term, which may explain more than the eigenpairs do."""
    titles = dict(PREDICTIONS)
    if analysis.is_fitted:
        titles[columns.HELD_OUT_R_WEIGHTS] = "Rank 2, from the weights, plus a linear term fitted on text"
    if analysis.profiles is not None and analysis.profiles.own_is_centred:
        for rank in columns.OWN_RANKS:
            titles[columns.own_metric_column(rank)] += ", plus the tangent"
    return titles
