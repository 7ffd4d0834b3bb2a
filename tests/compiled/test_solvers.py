"""The eigensolvers at the size of the paper's largest transformer, and at that of Llama-3-8B."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from compiled.harness import V5E_BYTES, check_no_host_calls, check_precision, shapes
from helpers import random_form

from jaxbil import Interaction
from jaxbil.runtime import backends
from jaxbil.tensor import closed_form
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.solvers import dense, lanczos, ritz, table

WIDTH, HIDDEN, FEATURES = 1024, 4096, 8192
BUDGETS = [V5E_BYTES // 2, 10**9]  # the default, and one with no room for the table


@pytest.fixture(scope="module")
def form():
    rng = np.random.default_rng(0)
    sizes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN), (FEATURES, WIDTH)]
    *layer, encoder = (rng.standard_normal(size, np.float32) for size in sizes)
    return Interaction(*layer).compose(after=encoder)


@pytest.fixture(autouse=True)
def one_chip(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def nbytes(*arrays):
    return sum(array.size * array.dtype.itemsize for array in arrays if array is not None)


@pytest.mark.parametrize("budget", BUDGETS)
def test_lanczos(form, target, budget):
    decomposer = Decomposer(form, 2, memory_budget=budget)
    assert decomposer.solvers[0] is lanczos.solve
    problem = decomposer.problem
    _, tile, size = lanczos._sizes(problem)
    assert budget < V5E_BYTES // 2 or 2 * tile == problem.backend.matmul_columns
    arguments = (lanczos._shared(problem), floats(size, HIDDEN), np.int32(size), ritz.Goal(*np.float32([-7, -11])))
    target.check(
        f"Lanczos, top 2, {size} features at once",
        lanczos._solve_chunk,
        *shapes(arguments, target.devices()[0]),
        tile=tile,
        backend=problem.backend,
        budget=budget,
    )


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("tiles", [1, 4])
def test_lanczos_seldom_waits_and_wastes_few_matrices(target, tiles):
    """Gaussian weights give flat spectra, which take the most steps and are what the cost model is for."""
    outputs = 128
    form = random_form(0, 256, 512, outputs)
    problem = Decomposer(form, 2, memory_budget=V5E_BYTES).problem
    goal = ritz.Goal(math.log(problem.tolerance), math.log(problem.risk))

    def count(backend):
        program = functools.partial(lanczos._solve_chunk, tile=outputs // tiles, backend=backend)
        (*_, residuals, steps), counts = target.count(
            program, lanczos._shared(problem), unit_factors(form).out, outputs, goal
        )
        assert np.isfinite(residuals).all()
        return np.asarray(steps), counts

    steps, (waits, matrices) = count(problem.backend)
    needed_steps, (_, needed) = count(backends.CPU)  # which checks each output alone, as soon as it is due
    spent = sum(number * problem.backend.eigh_cost(width) for width, number in matrices.items())
    assumed = outputs * lanczos._CHECKS * problem.backend.eigh_cost(round(2 * lanczos._flat_steps(problem)))
    print(f"{waits} waits in {steps.max()} steps, and {matrices.total()} matrices where {needed.total()} are needed")
    print(f"Those cost {spent / assumed:.2f} of the model's, and the steps {steps.sum() / needed_steps.sum():.2f}")
    assert waits <= (4 + 3 * tiles) * steps.max()
    assert matrices.total() <= 1.2 * needed.total()
    assert steps.sum() <= 1.15 * needed_steps.sum()
    assert 0.5 < spent / assumed < 1.5


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_the_dense_solver_never_waits(target):
    form = random_form(0, 16, 32, 6)
    batch = dense._Batch(form.left.T, form.right, form.out, None)
    program = functools.partial(dense._solve_chunk, k=2, backend=backends.current())
    assert target.count(program, batch, np.arange(6))[1] == (0, {16: 6})


def test_each_of_eight_chips_gets_full_tiles(form, target, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 8)
    decomposer = Decomposer(form, 2, method="iterative", memory_budget=V5E_BYTES // 2)
    assert decomposer.outputs_at_once >= FEATURES
    assert 2 * lanczos._sizes(decomposer.problem)[1] == backends.current().matmul_columns


@pytest.mark.parametrize("budget", BUDGETS)
def test_dense(form, target, budget):
    [device] = target.devices()
    decomposer = Decomposer(form, 60, method="dense", memory_budget=budget)
    problem = decomposer.problem
    tabulated = dense.wants_table(problem)
    assert tabulated == (budget == V5E_BYTES // 2)
    _, chunk, batch_size = dense._sizes(problem, decomposer.outputs_at_once, tabulated)

    whole_table = tiles = None
    if tabulated:
        factors = shapes((problem.left, problem.right, problem.inner), device)
        target.check("Building the table", table._build, *factors, budget=budget)
        whole_table = jax.eval_shape(table._build, *factors)
        arguments = shapes((whole_table, floats(batch_size, WIDTH)), device)
        target.check(f"{batch_size} matrices from the table", table.combined, *arguments, budget=budget)
        tiles = jax.eval_shape(table.combined, *arguments)
    batch = dense._Batch(floats(WIDTH, HIDDEN), floats(HIDDEN, WIDTH), floats(batch_size, HIDDEN), tiles)
    target.check(
        f"Dense, top 60, {chunk} features at once, {'beside' if tabulated else 'without'} the table",
        dense._solve_chunk,
        *shapes((batch, np.arange(chunk, dtype=np.int32)), device),
        k=60,
        backend=problem.backend,
        budget=budget - nbytes(whole_table),
    )


def test_both_solvers_at_the_size_of_llama_8b(form, target):
    """A chip's share of 131,072 features at rank 8, and the whole spectra of the faithfulness check."""
    [device] = target.devices()
    width, hidden, budget = 4096, 14_336, V5E_BYTES // 2
    side = np.broadcast_to(np.float32(0), (hidden, width))
    small = Decomposer(form, 8, memory_budget=budget).problem
    problem = dataclasses.replace(small, left=side, right=side, inner=side.T, outputs=131_072 // 8)
    assert lanczos.cost(problem) < dense.cost(problem)
    assert not dense.wants_table(problem)

    _, tile, size = lanczos._sizes(problem)
    random = floats(lanczos._most_steps(problem) + 1, 8, width)
    shared = lanczos._Shared([floats(2 * hidden, width)], [floats(width, 2 * hidden)], random)
    arguments = shapes((shared, floats(size, hidden), np.int32(size), ritz.Goal(*np.float32([-7, -11]))), device)
    name = f"Llama-3-8B: Lanczos, top 8, {size} features at once"
    target.check(name, lanczos._solve_chunk, *arguments, tile=tile, backend=problem.backend, budget=budget)

    _, chunk, batch_size = dense._sizes(dataclasses.replace(problem, k=width), 8, tabulated=False)
    batch = dense._Batch(floats(width, hidden), floats(hidden, width), floats(batch_size, hidden), None)
    arguments = shapes((batch, np.arange(chunk, dtype=np.int32)), device)
    name = f"Llama-3-8B: dense, whole spectra, {chunk} features at once"
    target.check(name, dense._solve_chunk, *arguments, k=width, backend=problem.backend, budget=budget)


def test_closed_forms(target):
    def block_of_the_kernel(*sides):
        with closed_form._on_device() as place:
            return closed_form.unit_products(*map(place, sides))

    has_float64 = backends.current().has_float64
    with jax.enable_x64(has_float64):
        lowered = target.lower(block_of_the_kernel, *shapes([floats(HIDDEN, WIDTH)] * 4, target.devices()[0]))
    check_no_host_calls(lowered)
    if has_float64:
        products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
        assert products
        assert not any("f32" in line for line in products)
    else:
        check_precision(lowered, "float32")
