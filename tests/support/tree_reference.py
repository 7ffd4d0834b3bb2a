"""A chain's tree written out in float64, coefficient by coefficient, and small chains to test on."""

import dataclasses
import itertools

import numpy as np

from jaxbil import Chain, Interaction

TERMS = ("embed_bias", "linear", "constant", "head_bias")


def random_chain(seed, widths=(3, 4, 3), terms=TERMS, inputs=3, hidden=4, outputs=2):
    normal = np.random.default_rng(seed).standard_normal

    def term(name, *shape):
        return normal(shape) if name in terms else None

    layers = [
        Interaction(
            *normal((2, hidden, below)) / np.sqrt(below),
            normal((above, hidden)) / 2,
            term("linear", above, below),
            term("constant", above),
        )
        for below, above in itertools.pairwise(widths)
    ]
    return Chain(
        normal((widths[0], inputs)),
        layers,
        normal((outputs, widths[-1])),
        embed_bias=term("embed_bias", widths[0]),
        head_bias=term("head_bias", outputs),
    )


def regauged(chain, maps):
    """The same function, with each bond multiplied by a matrix that has a left inverse."""
    inverses = [np.linalg.solve(m.T @ m, m.T) if m.shape[0] != m.shape[1] else np.linalg.inv(m) for m in maps]
    layers = []
    for form, before, after in zip(chain.layers, inverses, maps[1:], strict=False):
        linear = None if form.linear is None else after @ wide(form.linear) @ before
        constant = None if form.constant is None else after @ wide(form.constant)
        layers.append(
            Interaction(wide(form.left) @ before, wide(form.right) @ before, after @ wide(form.out), linear, constant)
        )
    embed_bias = None if chain.embed_bias is None else maps[0] @ wide(chain.embed_bias)
    head = wide(chain.head) @ inverses[-1]
    return Chain(maps[0] @ wide(chain.embed), layers, head, embed_bias=embed_bias, head_bias=chain.head_bias)


def wide(array, *shape):
    return np.zeros(shape) if array is None else np.asarray(array, np.float64)


def core(form):
    """[outputs + 1, inputs + 1, inputs + 1], symmetric, with the constant coordinate last."""
    outputs, inputs = form.n_outputs, form.n_inputs
    dense = np.zeros((outputs + 1, inputs + 1, inputs + 1))
    dense[:-1, :-1, :-1] = np.einsum("oh,hi,hj->oij", wide(form.out), wide(form.left), wide(form.right))
    dense[:-1, :-1, -1] = wide(form.linear, outputs, inputs)
    dense[:-1, -1, -1] = wide(form.constant, outputs)
    dense[-1, -1, -1] = 1
    return (dense + dense.swapaxes(1, 2)) / 2


def tree(chain, mean=None, root=None):
    """[outputs, all leaves' indices], over `[z, 1]` where the input is `mean + root @ z`."""
    root = np.eye(chain.n_inputs) if root is None else root
    embed = wide(chain.embed)
    start = wide(chain.embed_bias, len(embed)) + embed @ wide(mean, chain.n_inputs)
    below = np.block([[embed @ root, start[:, None]], [np.zeros(root.shape[1]), 1]])
    for form in chain.layers:
        below = np.einsum("oij,ia,jb->oab", core(form), below, below, optimize=True).reshape(form.n_outputs + 1, -1)
    return np.column_stack([wide(chain.head), wide(chain.head_bias, chain.n_outputs)]) @ below


def spectra(chain, constant=True, **inputs):
    """For each bond, the squared singular values of the tree with one subtree's leaves as its columns."""
    coefficients = tree(chain, **inputs)
    leaf = round(coefficients.shape[1] ** (0.5 ** len(chain.layers)))
    found = []
    for bond in range(len(chain.widths)):
        unfolded = coefficients.reshape(-1, leaf ** (2**bond))
        found.append(np.linalg.svd(unfolded if constant else unfolded[:, :-1], compute_uv=False) ** 2)
    return found


def relative_error(chain, narrow, **inputs):
    whole = tree(chain, **inputs)
    return np.linalg.norm(tree(narrow, **inputs) - whole) / np.linalg.norm(whole[:, :-1])


def forward(chain, x):
    """Of one input, from the tree."""
    leaves = np.append(x, 1)
    for _ in chain.layers:
        leaves = np.kron(leaves, leaves)
    return tree(chain) @ leaves


def in_units(chain, unit):
    """The same function, of inputs that are `unit` times as large."""
    return dataclasses.replace(chain, embed=wide(chain.embed) / unit)


def balanced_size(chain):
    """The inputs' deviation at which the tree's lowest and highest degrees have equal norms."""
    degrees = np.append(np.ones(chain.n_inputs, int), 0)
    for _ in chain.layers:
        degrees = np.add.outer(degrees, degrees).ravel()
    norms = np.sqrt(np.bincount(degrees, np.sum(tree(chain) ** 2, 0)))
    lowest, highest = 1 + np.flatnonzero(norms[1:])[[0, -1]]
    return (norms[lowest] / norms[highest]) ** (1 / (highest - lowest))
