"""Top-k SAEs around a language model's MLP. Most tests train in the same shapes, which then compile once."""

import dataclasses
import shutil
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from families import TINY
from numpy.testing import assert_allclose, assert_array_equal
from toy_task import interrupted

from jaxbil import load_transformer
from jaxbil.errors import ConfigError, DataError, InputError, StorageError
from jaxbil.language.outliers import NO_LIMITS
from jaxbil.language.passes import ForwardPass
from jaxbil.language.saes import activations, task
from jaxbil.language.saes.activations import Scaling, Shards, Spool
from jaxbil.language.saes.config import TRAINED_POINTS, SAESettings
from jaxbil.language.saes.training import SAETrainer
from jaxbil.language.text.documents import TextSample
from jaxbil.storage.stage import Stage

pytestmark = pytest.mark.slow

SETTINGS = SAESettings(sae_expansion=2, sae_k=2, sae_epochs=8, sae_batch_size=64, sae_learning_rate=0.02)
WIDTH = 12
ATOMS = 16
TOKENS = 4096


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load_transformer(TINY / "llama")


@pytest.fixture(scope="module")
def sample(lm):
    """Its tokens that count are exactly TOKENS."""
    documents = np.random.default_rng(0).integers(0, lm.config.n_vocab, (TOKENS // 16, 17), np.int32)
    return TextSample(list(documents), np.arange(len(documents)), 17)


def train(lm, sample, folder, settings=SETTINGS, memory_budget=None):
    trainer = SAETrainer(settings, lm.config.d_model, sample.tokens)
    trainer.run(lm, 1, sample, Stage(folder / "stage"), folder, memory_budget=memory_budget, progress=False)
    return trainer.saved(folder)


def numbered_spool(folder, shards, width=1):
    """Each token holds its number, and arrives with the other 49 of its document."""
    spool = Spool(folder, shards, width)
    documents = (np.arange(start, start + 50, dtype=np.float32) for start in range(0, spool.tokens, 50))
    spool.extend(np.broadcast_to(numbers[:, None, None], (50, 2, width)) for numbers in documents)
    return spool


def planted():
    """The atoms, [points, atoms, width], and sums of two of them, which are far from 0 and unlike at the two points."""
    rng = np.random.default_rng(0)
    dictionary = rng.standard_normal((2, ATOMS, WIDTH))
    dictionary /= np.linalg.norm(dictionary, axis=-1, keepdims=True)
    chosen = rng.random((TOKENS, ATOMS)).argsort(1)[:, :2]
    x = np.einsum("ts,ptsw->tpw", rng.uniform(0.5, 2, (TOKENS, 2)), dictionary[:, chosen])
    return dictionary, (x * [[3], [500]] + 40).astype(np.float32)


def train_on_array(x, folder):
    spool = Spool(folder, Shards.of(len(x), SETTINGS.sae_batch_size), WIDTH)
    spool.extend([x])
    return SAETrainer(SETTINGS, WIDTH, len(x)).train_on(spool, 0, None, memory_budget=None, progress=False)


def unexplained(sae, x):
    return np.mean((np.asarray(sae(x)) - x) ** 2) / x.var(0).mean()


def recovered(atoms, sae):
    """The share of the atoms that some latent writes."""
    return np.mean((atoms @ np.asarray(sae.weights()["decoder"]).T).max(1) > 0.9)


def test_the_sparse_products_and_their_gradients_equal_the_dense_ones():
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(shape, np.float32) for shape in ((6, 4), (6, 4), (5, 4))]
    winners = rng.random((5, 6)).argsort(1)[:, :3]
    mask = np.eye(6)[winners].sum(1)

    def fast(encoder, decoder, x):
        return jnp.sum(task.decode(decoder, winners, task.encode(encoder, winners, x)) ** 2) / 2

    encoder, decoder, x = (operand.astype(np.float64) for operand in operands)
    latents = x @ encoder.T * mask
    rebuilt = latents @ decoder
    back = rebuilt @ decoder.T * mask
    value, gradients = jax.jit(jax.value_and_grad(fast, (0, 1, 2)))(*operands)
    assert value == pytest.approx(np.sum(rebuilt**2) / 2, rel=1e-5)
    for gradient, expected in zip(gradients, (back.T @ x, latents.T @ rebuilt, back @ encoder), strict=True):
        assert_allclose(gradient, expected, rtol=1e-4, atol=1e-4)


def test_the_shards_hold_each_token_once_and_each_mixes_all_documents(tmp_path):
    spool = numbered_spool(tmp_path, Shards(7, 1000))
    shards = [spool.shard(index)[:, 0, 0].astype(int) for index in range(7)]
    assert_array_equal(np.sort(np.concatenate(shards)), np.arange(7000))
    for shard in shards:
        by_document = np.bincount(shard // 50, minlength=140)
        assert np.count_nonzero(by_document) >= 138
        assert by_document.max() < 20


def test_memory_does_not_grow_with_the_tokens(tmp_path):
    def peak(tokens):
        tracemalloc.start()
        spool = numbered_spool(tmp_path / str(tokens), Shards.of(tokens, 16), width=64)
        Scaling.of(spool.shard(0))(spool.shard(1))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1024) * 1.2 > peak(16384)


def test_the_spool_holds_the_counted_tokens_and_goes_on_after_a_cut_block(lm, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbil.language.outliers.TOKENS", 256)  # those are read again
    spool = Spool(tmp_path, Shards(4, TOKENS // 4), WIDTH)
    activations.fill(spool, lm, 0, sample.rows(), progress=False)
    whole = np.concatenate([spool.shard(index) for index in range(4)])
    direct = np.concatenate(
        [np.stack(values, 1) for values in ForwardPass(lm).counted(sample.rows(), 0, NO_LIMITS, TRAINED_POINTS)]
    )
    assert_array_equal(np.sort(whole, 0), np.sort(direct, 0))

    (tmp_path / "block-3.f32").write_bytes(b"cut")
    with pytest.raises(StorageError, match="Run again"):
        spool.shard(0)
    batches = []
    embed = ForwardPass.embed
    monkeypatch.setattr(ForwardPass, "embed", lambda reader, batch: batches.append(batch) or embed(reader, batch))
    activations.fill(spool, lm, 0, sample.rows(), progress=False)
    assert len(batches) < len(list(ForwardPass(lm).batches(sample.rows())))
    assert_array_equal(np.concatenate([spool.shard(index) for index in range(4)]), whole)


def test_interrupted_training_resumes_bit_for_bit_and_is_then_reused(
    lm, sample, tmp_path, monkeypatch, trained_members
):
    values = [
        np.concatenate(pieces)
        for pieces in zip(*ForwardPass(lm).counted(sample.rows(), 1, NO_LIMITS, TRAINED_POINTS), strict=True)
    ]
    straight = train(lm, sample, tmp_path / "straight")
    epochs = sum(trained_members)
    with interrupted():
        train(lm, sample, tmp_path / "resumed")
    monkeypatch.delattr(ForwardPass, "embed")
    resumed = train(lm, sample, tmp_path / "resumed")
    assert sum(trained_members) == 2 * epochs
    assert not list(tmp_path.rglob("block-*"))

    shutil.rmtree(tmp_path / "resumed" / "stage")
    reused = train(lm, sample, tmp_path / "resumed")
    for saes in (resumed, reused):
        places = [(sae.config.point, sae.config.layer) for sae in (saes.sae_in, saes.sae_out)]
        assert places == [("mlp-in", 1), ("mlp-out", 1)]
        jax.tree.map(assert_array_equal, saes.sae_in.weights(), straight.sae_in.weights())
        jax.tree.map(assert_array_equal, saes.sae_out.weights(), straight.sae_out.weights())
    for point, sae in enumerate([reused.sae_in, reused.sae_out]):
        assert unexplained(sae, values[point]) < 0.5 < unexplained(sae, values[1 - point])


def test_a_known_dictionary_is_recovered(tmp_path):
    dictionary, x = planted()
    for point, sae in enumerate(train_on_array(x, tmp_path)):
        assert recovered(dictionary[point], sae) > 0.8
        assert recovered(dictionary[1 - point], sae) < 0.2
        assert unexplained(sae, x[:, point]) < 0.1


def test_dead_latents_are_revived(tmp_path, monkeypatch):
    x = planted()[1]

    def mostly_dead(*arguments):
        usual = task.make_task(*arguments)

        def init(key, hyper):
            weights = usual.init(key, hyper)
            return {**weights, "encoder": weights["encoder"].at[8:].multiply(1e-3)}

        return dataclasses.replace(usual, init=init)

    def outcome(folder):
        sae = train_on_array(x, folder)[0]
        return np.sum(np.asarray(sae.encode(x[:, 0])).any(0)), unexplained(sae, x[:, 0])

    monkeypatch.setattr("jaxbil.language.saes.training.make_task", mostly_dead)
    live, error = outcome(tmp_path / "with")
    monkeypatch.setattr(task, "_REVIVAL_WEIGHT", 0)
    live_without, error_without = outcome(tmp_path / "without")
    assert live_without < ATOMS <= live
    assert error < error_without / 2


def test_a_diverged_sae_is_refused_and_not_saved(lm, sample, tmp_path):
    with pytest.raises(InputError, match="diverged.*Lower sae_learning_rate"):
        train(lm, sample, tmp_path, SETTINGS.replace(sae_learning_rate=30.0))
    assert not list(tmp_path.glob("sae-*"))


def test_activations_that_are_constant_or_not_finite_are_refused(lm, sample, tmp_path, monkeypatch):
    x = planted()[1][:100]
    x[10:, 1] = 7
    with pytest.raises(DataError, match="mlp-out is the same on most tokens"):
        Scaling.of(x)
    monkeypatch.setattr(ForwardPass, "counted", lambda *_: [[np.full((9, WIDTH), np.inf)] * 2])
    with pytest.raises(DataError, match="layer 1 are not all finite"):
        train(lm, sample, tmp_path)


@pytest.mark.parametrize(
    ("changes", "width", "tokens", "error", "message"),
    [
        ({"sae_k": 33}, 8, 10**5, ConfigError, "have 32 latents"),
        ({}, 8, 8191, DataError, "need 8,192 tokens.*Give more text"),
        ({"sae_tokens": 20_000}, 576, 10**6, DataError, "need 23,040 tokens.*Raise sae_tokens"),
        ({"sae_epochs": 10**9}, 8, 10**5, ConfigError, "more than can be counted"),
        ({"sae_tokens": 10**9}, 10**6, 10**9, InputError, "Lower sae_expansion"),
    ],
)
def test_settings_that_cannot_train_are_refused(changes, width, tokens, error, message):
    with pytest.raises(error, match=message):
        SAETrainer(SAESettings(**changes), width, tokens).check()


def test_too_small_a_budget_or_disk_is_refused_before_anything_is_written(lm, sample, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Raise the budget"):
        train(lm, sample, tmp_path, memory_budget=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100_000))
    with pytest.raises(StorageError, match="lower sae_tokens"):
        train(lm, sample, tmp_path)
    assert not list(tmp_path.iterdir())
