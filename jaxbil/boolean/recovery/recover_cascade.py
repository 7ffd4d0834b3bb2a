"""Cascading disentanglement, for a net with two hidden layers."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from jaxbil.boolean.codes import column_correlations, correlated_pairs
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.net_oracle import Oracle
from jaxbil.boolean.recovery.by_queries import WIDEST
from jaxbil.boolean.recovery.recover import Recovered, recover_formula
from jaxbil.boolean.samplers import any_density
from jaxbil.errors import InputError

_SAME = 0.99
_UNUSED = 0.05
_CHECKED = 2000


class Cascade(NamedTuple):
    """`features` are ANDs of the inputs. In `formula`, and for `upper`, variable i is `features[i]`.

    `formula.unexplained` concerns the whole net, while the formula's two tables concern `upper`.
    """

    features: list[Formula]
    formula: Recovered
    upper: BooleanNet


def cascade(model: BooleanNet, *, output: int | None = None) -> Cascade:
    """The first layer's features, the second layer rewritten over them, and the formula that it computes.

    Variables whose columns look alike make a feature, so features must not share variables. A feature's code is
    the step in the first layer's activations when it turns on; the codes are the paper's D*, and `w @ D*` its C.
    """
    net = Oracle(model, output)
    if net.middle is None:
        raise InputError("cascade reads a net with two hidden layers. For one, call recover_formula.")
    weight, bias = net.middle
    base = net.hidden(np.zeros(net.n_inputs))
    features, codes, rest = [], [], base
    for variables in _groups(net.w1 * np.linalg.norm(weight * net.w2[:, None], axis=0)[:, None]):
        patterns = np.array(list(itertools.product((True, False), repeat=len(variables))))
        x = np.zeros((len(patterns), net.n_inputs))
        x[:, variables] = patterns
        h = net.hidden(x)
        # An AND has one pattern that the next layer sees as unlike all the others.
        on = np.linalg.norm((h - h.mean(0)) @ weight.T, axis=1).round(6).argmax()
        off = np.delete(h, on, 0).mean(0)
        features.append(Formula([zip(variables, patterns[on], strict=True)]))
        codes.append(h[on] - off)
        rest = rest + off - base
    if not features:
        raise InputError("The first layer ignores its inputs, so it has no features.")
    upper = BooleanNet.from_weights(weight @ np.transpose(codes), bias + weight @ rest, net.w2, net.b2)
    formula = recover_formula(upper, warn=False)
    # `upper` only approximates the second layer, so a formula that suits it may still not suit the net.
    x = any_density(np.random.default_rng(0), _CHECKED, net.n_inputs)
    if errors := np.mean(formula(np.column_stack([feature(x) for feature in features])) != net(x)):
        formula.unexplained = f"it differs from the formula of these features on {100 * errors:.3g}% of inputs"
    return Cascade(features, formula, upper)


def _groups(w1: np.ndarray) -> list[np.ndarray]:
    """Variables that are each other's best partners, or have all but the same column."""
    sizes = np.linalg.norm(w1, axis=0)
    used = np.flatnonzero(sizes > _UNUSED * sizes.max())
    correlations, partners = column_correlations(np.abs(w1[:, used])), np.eye(len(used), dtype=bool)
    if len(used):
        partners = partners[correlated_pairs(w1[:, used])]
    count, labels = connected_components(
        (correlations > _SAME) | (partners & partners.T & (correlations > 0)), directed=False
    )
    return [used[labels == label][:WIDEST] for label in range(count)]
