"""Mixed precision against float32, side by side: speed, accuracy and ranks of classifiers, and a language model's pass.

Speeds are measured only on a device that multiplies in bfloat16. Elsewhere `--force` takes the same path through slower
kernels, and measures what the rounding changes. The error of a GPU's float32 training is emulated on any device.
"""

import argparse
import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from measure import hardware, in_turns, reduced, target
from sweep import compiled_sweep, epochs_a_round

import jaxbil
from jaxbil.language.training.task import architecture, make_task
from jaxbil.runtime import backends
from jaxbil.runtime.resources import resolve_budget
from jaxbil.sweep.group import Group

MODELS = ("HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")
TEXT = Path(__file__).parents[1] / "docs" / "tutorial.md"  # any English will do, since both sides read the same
RANKS = ["effective_rank_embed", "effective_rank_input"]


def six_products() -> None:
    """BF16_BF16_F32_X6 cuts each factor into three bfloat16 parts, and adds the six largest of their nine products.

    The sums here are this device's own. A tensor core rounds them otherwise.
    """

    def parts(matrix: np.ndarray) -> list[np.ndarray]:
        found: list[np.ndarray] = []
        for _ in range(3):  # each is the upper half of the bits of what remains
            found.append(((matrix - sum(found)).view(np.uint32) & 0xFFFF0000).view(np.float32))
        return found

    left, right = np.random.default_rng(0).standard_normal((2, 2048, 2048), np.float32)
    # All go through JAX, since NumPy adds in another order, with less error.
    lefts, rights = jax.device_put((parts(left), parts(right)))
    products = {
        "float32": jnp.matmul(left, right),
        "six in bfloat16, emulated": sum(lefts[i] @ rights[order - i] for order in (2, 1, 0) for i in range(order + 1)),
        "one in bfloat16": jnp.matmul(*(a.astype(jnp.bfloat16).astype(np.float32) for a in (left, right))),
    }
    exact = left.astype(float) @ right
    for name, product in products.items():
        error = np.linalg.norm(np.asarray(product) - exact) / np.linalg.norm(exact)
        target(f"Error of a product of width 2,048: {name}", f"{error:.1e}", None, True)


def training_speed(name: str, compiled: Callable[[bool], Group], epochs: int, rounds: int, goal: float | None) -> None:
    """`compiled(mixed)` has enough epochs for the rounds, and for one more that warms up."""
    plain, mixed = compiled(False), compiled(True)
    work = {"float32": lambda: plain.advance(epochs), "mixed": lambda: mixed.advance(epochs)}
    slow, fast = (statistics.median(took[1:]) for took in in_turns(work, rounds + 1).values())
    target(f"Speed-up of training {name}", f"{slow / fast:.2f}x", goal and f"{goal}x", slow >= (goal or 0) * fast)


def training_speeds(config: jaxbil.VisionConfig, rounds: int) -> None:
    data, epochs = jaxbil.load_dataset(config.dataset), epochs_a_round()
    models, all_epochs = len(config.regimes) * len(config.seeds), (rounds + 1) * epochs

    def classifiers(mixed: bool) -> Group:
        return compiled_sweep(config.replace(mixed_precision=mixed, epochs=all_epochs), data, models)[0]

    def transformer(mixed: bool) -> Group:
        default = jaxbil.LanguageConfig(mixed_precision=mixed, epochs=all_epochs)
        rows = np.random.default_rng(0).integers(0, default.vocabulary, (320, default.context), np.int32)
        task = make_task(default, architecture(default, default.vocabulary), len(rows))
        group = Group(task, [{"seed": 0}], [], jax.device_put((rows, rows[: default.batch_size])))
        group.compile(resolve_budget(None))
        return group

    training_speed(f"{models} classifiers", classifiers, epochs, rounds, 1.4)
    training_speed("the default transformer", transformer, epochs, rounds, None)


def training_results(config: jaxbil.VisionConfig) -> None:
    """Both sides have the same seeds. The spread between seeds is the control."""

    def table(mixed: bool) -> pd.DataFrame:
        with tempfile.TemporaryDirectory() as folder:
            runs = jaxbil.run_experiment(config.replace(mixed_precision=mixed), folder, progress=False)
            assert runs.results["products"] == [backends.product_type(mixed)]
            return runs.table.set_index(["regime", "seed"])[["accuracy", *RANKS]]

    plain, mixed = table(False), table(True)
    means, mixed_means = (each.groupby("regime").mean() for each in (plain, mixed))
    spread = plain.groupby("regime").std()
    print(pd.concat({"float32": means, "mixed": mixed_means, "between seeds": spread}).round(4))
    points = 100 * (mixed_means - means)["accuracy"].abs().max()
    ranks = (mixed_means / means - 1)[RANKS].abs().max(axis=None)
    target("Largest change in a regime's accuracy, in points", f"{points:.3f}", "0.1", points <= 0.1)
    target("Largest change in a regime's effective rank", f"{ranks:.2%}", "5%", ranks <= 0.05)


def language_model(repo: str, rounds: int, is_timed: bool) -> None:
    plain, mixed = (jaxbil.load_transformer(repo, mixed_precision=each) for each in (False, True))
    tokens = np.reshape(plain.tokenizer(TEXT.read_text())["input_ids"][:1024], (2, 512))
    exact, rounded = (jax.nn.log_softmax(lm(tokens)) for lm in (plain, mixed))
    name = Path(repo).name
    divergence = jnp.sum(jnp.exp(exact) * (exact - rounded), -1).mean()
    target(f"{name}: KL divergence from float32", f"{divergence:.1e}", None, True)
    target(f"{name}: same likeliest token", f"{np.mean(exact.argmax(-1) == rounded.argmax(-1)):.1%}", None, True)
    if is_timed:
        times = in_turns({"float32": lambda: plain(tokens), "mixed": lambda: mixed(tokens)}, rounds)
        slow, fast = map(statistics.median, times.values())
        target(f"{name}: speed-up of 2 x 512 tokens", f"{slow / fast:.2f}x", None, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="vision.py", help="the classifiers, such as vision.py:quick")
    parser.add_argument("--models", nargs="*", default=MODELS, metavar="REPO")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--force", action="store_true", help="round to bfloat16 also on a CPU without instructions")
    options = parser.parse_args()
    print(hardware())
    six_products()
    backend = backends.current()
    if not backend.has_bfloat16:
        target("Speed-up of mixed precision: this device has no bfloat16", "unmeasured", None, True)
        if not (options.force and backend.is_host):
            return
        backends.current = lambda: dataclasses.replace(backend, has_bfloat16=True)
    if options.config != parser.get_default("config"):
        reduced(options.config)
    config = jaxbil.load_config(options.config)
    if backend.has_bfloat16:
        training_speeds(config, options.rounds)
    for repo in options.models:
        language_model(repo, options.rounds, backend.has_bfloat16)
    training_results(config)


if __name__ == "__main__":
    main()
