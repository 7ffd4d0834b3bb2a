"""The programs that the sweep engine chooses on an accelerator, at the papers' sizes.

Without libtpu, the engine sizes its chunks by the CPU compiler's figures, and those are the ones checked here.
"""

import re
import types

import jax
import numpy as np
import pytest
from compiled import harness
from flax import nnx

import jaxbil
from jaxbil import sweep
from jaxbil.boolean.net import BooleanNet
from jaxbil.boolean.study import study
from jaxbil.boolean.study import task as boolean_task
from jaxbil.boolean.study.problems import VALID_EXAMPLES
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.images import mlp_task
from jaxbil.classifiers.studies.vision.deep import deep_task
from jaxbil.language.saes import task as sae_task
from jaxbil.language.saes.activations import Shards
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.training import task as transformer_task
from jaxbil.runtime import hosts
from jaxbil.runtime.devices import whole_bytes
from jaxbil.sweep import data_parallel
from jaxbil.sweep.chunking import Chunking
from jaxbil.sweep.group import Group
from jaxbil.sweep.planner import Planner

BUDGET = harness.V5E_BYTES // 2  # the engine's default
TS_MEDIUM = jaxbil.LanguageConfig(
    layers=6, width=512, heads=8, context=256, batch_size=32, sae_expansion=4, sae_k=30, sae_batch_size=4096
)


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def vision(seeds=5, layers=1, **settings):
    splits = [Split(array(count, 784), array(count, dtype=np.int32)) for count in (60_000, 10_000)]
    mnist = types.SimpleNamespace(train=splits[0], classes=range(10))
    config = jaxbil.VisionConfig(**settings)
    task = mlp_task(config, mnist, noisy=True) if layers == 1 else deep_task(config, mnist, layers, noisy=True)
    members = sweep.grid(seed=range(seeds), noise=[0, 0.4], weight_decay=[0, 1], learning_rate=[1e-3])
    return Group(task, members, ["noise", "weight_decay", "learning_rate"], tuple(splits))


def boolean():
    config = jaxbil.load_config("boolean:scaling", clauses=16, hidden=32, seeds=range(1000)).resolved()
    members = study.members_of(config)
    words = 1 + -(-members[0]["inputs"] // 32)
    sizes = {"train": members[0]["examples"], "valid": VALID_EXAMPLES}
    splits = {name: np.zeros((words, size), np.uint32) for name, size in sizes.items()}
    task = boolean_task.make_task(config, *(members[0][key] for key in boolean_task.SHAPES))
    return Group(task, members, [], None, [splits] * len(members))


def transformer(**settings):
    config = TS_MEDIUM.replace(**settings)
    task = transformer_task.make_task(config, transformer_task.architecture(config, 4096), 1_000_000)
    return Group(task, [{"seed": 0}], [], (array(1_000_000, 256, dtype=np.int32), array(1000, 256, dtype=np.int32)))


def saes():
    shards = Shards.of(10**7, 4096)
    task = sae_task.make_task(SAESettings(sae_expansion=8, sae_k=30, sae_batch_size=4096), 1024, shards)
    return Group(task, [{"seed": point, "point": point} for point in (0, 1)], ["point"], array(shards.tokens, 2, 1024))


@pytest.fixture
def check(target, monkeypatch):
    """Checks a group's program on that many chips. For a TPU it returns the engine's plan, and for CUDA None."""

    def check(name, group, chips=1, *, precision="float32", budget=BUDGET):
        monkeypatch.setattr(hosts, "visible", lambda: target.devices(chips))
        plan = group.planner.plan(budget) if target.platform == "tpu" else None
        sites = group.planner.sites()
        chunking = plan.chunking if plan else Chunking.fastest(group.streams, None, len(sites))
        function, arguments = group.planner.program(chunking, sites[0])
        with data_parallel.working_partitioner():
            lowered = target.lower(function, *arguments)
        harness.check_precision(lowered, precision)
        harness.check_no_host_calls(lowered)
        if plan:
            program = plan.programs[sites[0]]
            chunk = whole_bytes(arguments[:4])
            waiting = (len(chunking.chunks(group.streams)) - 1) * chunk * chunking.resident
            needed = harness.bytes_per_chip(program) + waiting
            harness.record(name, chips, needed, budget)
            assert needed <= budget
            assert program.memory_analysis().alias_size_in_bytes >= whole_bytes(arguments[0])  # the state is donated
        return plan

    return check


@pytest.mark.parametrize(
    ("name", "make", "precision"),
    [
        ("20 MNIST models", vision, "float32"),
        ("20 MNIST models, mixed precision", lambda: vision(mixed_precision=True), "bfloat16"),
        ("20 MNIST models of 4 layers", lambda: vision(layers=4), "float32"),
        ("1,000 Boolean nets", boolean, "float32"),
    ],
)
def test_a_sweep_is_one_chunk_that_stays_on_the_chip(name, make, precision, check):
    group = make()
    if plan := check(name, group, precision=precision):
        assert (plan.chunking.size, plan.chunking.resident) == (len(group.seeds), True)


@pytest.mark.parametrize(("budget", "resident"), [(4e9, True), (1e9, False)])
def test_a_sweep_beyond_its_budget_comes_out_in_chunks(budget, resident, check, monkeypatch):
    compiled = []
    compile_chunking = Planner._compile
    monkeypatch.setattr(Planner, "_compile", lambda *a: compiled.append(a[1].size) or compile_chunking(*a))
    name = f"400 MNIST models, in chunks that wait on the {'chip' if resident else 'host'}"
    if plan := check(name, vision(seeds=100), budget=int(budget)):
        assert plan.chunking.resident == resident
        assert 1 < plan.chunking.size <= max(compiled) < 400
        assert len(compiled) <= 3


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("A transformer of 6 layers and width 512", transformer),
        ("Two SAEs of 8,192 latents at width 1,024", saes),
    ],
)
def test_four_chips_share_the_work_of_one_model(name, make, check):
    alone, split = (check(name, make(), chips) for chips in (1, 4))
    if split:
        assert split.splits_batches
        one, four = (plan.programs[plan.sites[0]] for plan in (alone, split))
        # Each loop counts once here, so the transformer's test pass, which every chip repeats, is a quarter of its sum.
        share = 0.45 if make is transformer else 0.3
        assert four.cost_analysis()["flops"] < share * one.cost_analysis()["flops"]
        text = four.as_text()
        assert not re.findall(r" (all-gather|all-to-all)(?:-start)?\(.*", text)
        # The loops are over epochs and steps. No sum over the chips may be in a third, as over an SAE's slots.
        sums = re.findall(r' all-reduce(?:-start)?\(.*op_name="([^:"]*)', text)
        assert max(name.count("while/") for name in sums) == 2


def test_a_transformer_in_mixed_precision(check):
    check(
        "That transformer, mixed precision, 1 layer",
        transformer(mixed_precision=True, layers=1),
        4,
        precision="bfloat16",
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: jaxbil.BilinearMLP(12, 3, width=8, layers=2, bias=True, rngs=rngs),
        *(lambda rngs, v=v: jaxbil.CPModel(12, 3, rank=4, variant=v, rngs=rngs) for v in ("fixed", "lambda", "gated")),
        lambda rngs: BooleanNet.from_weights(
            np.eye(12), None, np.eye(12), embedding=np.eye(12), middle=(np.eye(12), np.ones(12))
        ),
    ],
)
def test_a_model_and_its_gradient_are_float32_outside_a_sweep(make, target):
    model = make(nnx.Rngs(0))
    harness.check_precision(target.lower(jax.value_and_grad(lambda x: model(x).sum()), array(5, 12)), "float32")
