"""Spectra over training, on hand-built sweeps and against float64 references."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from toy_task import DATA, toy_task
from tree_reference import in_units

import jaxbil
from jaxbil import plots, sweep
from jaxbil.sweep.snapshot import SavedGroup

KEEP = [2, 0, 2, 3]  # out of order, with a repeat, and without the last epoch
EPOCHS = 5


def hand_built(members, weights_at, keep=KEEP, diverged=(), stopped_at=None):
    """A sweep whose member `index` has the weights `weights_at(index, epoch)`."""
    groups = []
    for index in range(len(members)):
        stop = (stopped_at or {}).get(index, 0)
        final = weights_at(index, stop or EPOCHS)
        copies = [weights_at(index, min(epoch, stop or EPOCHS)) for epoch in keep]
        groups.append(
            SavedGroup(
                indices=[index],
                epochs_done=EPOCHS,
                keep=list(keep),
                weights={name: array[None] for name, array in final.items()},
                history={"loss": np.zeros((1, EPOCHS))},
                kept={name: np.stack([copy[name] for copy in copies])[None] for name in final if keep},
                optimizer={},
                first_loss=np.zeros(1),
                diverged=np.array([index in diverged]),
                stopped_at=np.array([stop]),
            )
        )
    return sweep.Trained(members, {}, groups, step=EPOCHS, seconds=0.0)


def random_weights(index, epoch, hidden=2, layers=1):
    rng = np.random.default_rng([index, epoch])
    shapes = {"embed.weight": (hidden, 6), "head.weight": (3, hidden)}
    for layer in range(layers):
        shapes |= {f"blocks.{layer}.weight": (2 * hidden, hidden), f"blocks.{layer}.bias": (2 * hidden,)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def matrices(weights):
    embed, head, both = (weights[f"{name}.weight"].astype(np.float64) for name in ("embed", "head", "blocks.0"))
    product = np.einsum("oh,hi,hj->oij", head, *np.split(both @ embed, 2))
    return (product + product.transpose(0, 2, 1)) / 2


def cosines(a, b):
    return np.sum(a * b, (1, 2)) / np.linalg.norm(a, axis=(1, 2)) / np.linalg.norm(b, axis=(1, 2))


MLP = jaxbil.BilinearMLP.from_weights


@pytest.mark.parametrize("hidden", [2, 7], ids=["narrower than the input", "wider"])
def test_each_output_matches_float64(hidden):
    def weights_at(index, epoch):
        return random_weights(index, epoch, hidden)

    spectra = jaxbil.spectra_over_training(hand_built(sweep.grid(seed=[0, 1]), weights_at), MLP, k=2)
    assert spectra.bonds.empty
    assert spectra.models["epoch"].tolist() == [0, 2, 3, 5] * 2
    for (member, epoch), rows in spectra.outputs.groupby(["member", "epoch"]):
        now = matrices(weights_at(member, epoch))
        values = np.array([sorted(each, key=abs, reverse=True) for each in np.linalg.eigvalsh(now)])
        assert_allclose(rows.filter(like="eigenvalue"), values[:, :2], rtol=1e-4)
        assert_allclose(rows["effective_rank"], np.abs(values).sum(1) ** 2 / np.sum(values**2, 1), rtol=1e-4)
        assert_allclose(rows["similarity"], cosines(now, matrices(weights_at(member, EPOCHS))), atol=1e-5)
        assert_allclose(rows["control"], cosines(now, matrices(weights_at(1 - member, EPOCHS))), atol=1e-5)


def test_known_answers_for_a_net_that_grows_a_second_square():
    def weights_at(index, epoch):
        return {"out": np.array([[epoch > 0, -1.0 * (epoch > 2)]])}

    trained = hand_built([{"seed": 0}], weights_at)
    spectra = jaxbil.spectra_over_training(trained, lambda w: jaxbil.Interaction(np.eye(2), np.eye(2), w["out"]))
    assert_allclose(spectra.outputs["effective_rank"], [np.nan, 1, 2, 2])
    assert_allclose(spectra.outputs["similarity"], [np.nan, 0.5**0.5, 1, 1], rtol=1e-6)
    assert_allclose(spectra.models["similarity"], [np.nan, 2 / 12**0.5, 1, 1])  # E[x⁴ - x²y²] / sqrt(3 * 4)
    assert spectra.outputs.filter(like="eigenvalue").shape[1] == 2
    assert spectra.models["control"].isna().all()
    legend = plots.spectra_over_training(spectra).axes[-1].get_legend()
    assert "there is none" in legend.get_texts()[1].get_text()


@pytest.mark.draws
def test_a_sweep_of_two_depths_has_outputs_and_bonds():
    members = [{**member, "name": r"$\nonsense$"} for member in sweep.grid(layers=[1, 2], seed=[0, 1])]
    members[0]["name"] = members[1]["name"] = "plain"
    inputs = {"mean": np.linspace(0, 1, 6), "covariance": np.diag(np.linspace(1, 2, 6))}

    def weights_at(index, epoch):
        return random_weights(index, epoch, layers=members[index]["layers"])

    spectra = jaxbil.spectra_over_training(hand_built(members, weights_at), MLP, **inputs)
    assert (set(spectra.outputs["member"]), set(spectra.bonds["member"])) == ({0, 1}, {2, 3})
    now = MLP(weights_at(2, 3))
    values = np.array(jaxbil.bond_spectra(now.chain(), constant=False, **inputs))
    rows = spectra.bonds.query("member == 2 and epoch == 3")
    assert_allclose(rows[["eigenvalue_1", "eigenvalue_2"]], values)
    assert_allclose(rows["effective_rank"], values.sum(1) ** 2 / np.sum(values**2, 1))
    whole = spectra.models.set_index(["member", "epoch"])
    assert_allclose(
        whole.loc[2, 3], [jaxbil.tree_similarity(now, MLP(weights_at(i, EPOCHS)), **inputs) for i in (2, 3)]
    )

    figure = plots.spectra_over_training(spectra)
    assert [axes.get_ylabel() for axes in figure.axes[:-1:2]] == [
        "Mean over outputs",
        "After the embedding",
        "After layer 1",
        "After layer 2",
    ]
    assert figure.png()  # which fails if the name is read as mathematics


def test_diverged_members_are_left_out_and_stopped_ones_end_early(caplog):
    members = sweep.grid(rate=[0.1, 0.2], seed=[2, 0, 1])
    trained = hand_built(members, random_weights, diverged=[2], stopped_at={1: 1})
    spectra = jaxbil.spectra_over_training(trained, MLP, where={"rate": 0.1})
    assert "1 of the 3 members diverged" in caplog.text
    assert spectra.models.groupby("member")["epoch"].agg(list).to_dict() == {0: [0, 2, 3, 5], 1: [0, 1]}
    ends = spectra.models.groupby("member").last()
    assert_allclose(ends["similarity"], 1)
    assert_allclose(ends["control"], jaxbil.function_similarity(MLP(random_weights(0, 5)), MLP(random_weights(1, 1))))

    own = spectra.models.query("member == 0")["similarity"].to_numpy()
    drawn = plots.spectra_over_training(spectra).axes[-1].lines[0]
    assert_allclose(drawn.get_ydata()[2:], (own[1:] + 1) / 2)  # the member that stopped still counts


@pytest.mark.slow
def test_a_stored_sweep_knows_its_epochs_and_gives_the_same_spectra(tmp_path):
    def to_model(weights):
        return jaxbil.Interaction(weights["w"].T, weights["w"].T, np.ones((1, 3)))

    task = dataclasses.replace(toy_task(), keep=[3, 0, 1], stop=lambda history, epoch: epoch == 1)
    with sweep.claim(tmp_path, {}) as folder:
        trained = sweep.train(task, sweep.grid(seed=[0, 1], noise=[0.0], rate=[0.05]), DATA, folder=folder)
    runs = jaxbil.load_runs(tmp_path)
    assert runs.kept_epochs(seed=1) == trained.kept_epochs(1) == [3, 0, 1]
    stored = jaxbil.spectra_over_training(runs, to_model).outputs
    assert stored["epoch"].tolist() == [0, 1, 2] * 2
    assert stored.equals(jaxbil.spectra_over_training(trained, to_model).outputs)
    with pytest.raises(jaxbil.InputError, match="Pass to_model"):
        jaxbil.spectra_over_training(runs)


@pytest.mark.parametrize(
    ("built", "options", "message"),
    [
        ({"keep": []}, {}, "kept no weights"),
        ({"diverged": [0]}, {}, "Every member diverged"),
        ({}, {"to_model": None}, "Pass to_model"),
        ({}, {"to_model": "mlp"}, "must be a function"),
        ({}, {"to_model": dict}, "What to_model returns must be a Chain"),
        ({}, {"to_model": lambda weights: MLP(weights, gate="relu")}, "relu gate"),
        ({}, {"k": 0}, "k must be"),
        ({}, {"where": {"sead": 0}}, "Did you mean 'seed'"),
        ({}, {"where": {"seed": 7}}, r"Choose from: \[0\]"),
        ({}, {"where": "seed"}, "must be a dict"),
    ],
)
def test_mistakes_are_named(built, options, message):
    with pytest.raises(jaxbil.InputError, match=message):
        jaxbil.spectra_over_training(hand_built([{"seed": 0}], random_weights, **built), **{"to_model": MLP, **options})


def test_the_function_and_the_plot_name_what_they_take():
    with pytest.raises(jaxbil.InputError, match="load_runs"):
        jaxbil.spectra_over_training("runs/addition")
    with pytest.raises(jaxbil.InputError, match=r"result of jaxbil\.spectra_over_training"):
        plots.spectra_over_training(hand_built([{"seed": 0}], random_weights))


def test_models_that_read_bytes_need_the_inputs_size():
    trained = hand_built(sweep.grid(seed=[0, 1]), random_weights)

    def in_bytes(weights):
        return in_units(MLP(weights).chain(), 255)

    with pytest.raises(jaxbil.InputError, match="seems to read larger numbers"):
        jaxbil.spectra_over_training(trained, in_bytes)
    found = jaxbil.spectra_over_training(trained, in_bytes, covariance=255**2)
    assert_allclose(found.models, jaxbil.spectra_over_training(trained, MLP).models, atol=1e-5)
