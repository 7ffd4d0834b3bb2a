"""CP models against the dense one, with the same batches: time per step, time to an accuracy, size and memory."""

import argparse
import functools
import math
import statistics

import jax
import numpy as np
from measure import hardware, in_turns, on_gpu, target

import jaxbil
from jaxbil.classifiers.studies.cp import make_task
from jaxbil.runtime.resources import resolve_budget
from jaxbil.sweep.group import Group

GOALS = (0.95, 0.97)
MEMBER = {"seed": 42, "noise": 0.0, "weight_decay": 0.1, "learning_rate": 4e-3, "penalty": 0.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 64, 128, 256])
    options = parser.parse_args()
    data, config = jaxbil.load_dataset(options.dataset), jaxbil.CPConfig(full_batch=False, epochs=options.epochs)
    splits, groups = jax.device_put((data.train, data.test)), {}
    for name, shape in {
        "dense": ("dense", 256),
        **{f"CP, R={rank}": ("lambda", rank) for rank in options.ranks},
    }.items():
        groups[name] = Group(make_task(config, data, *shape), [MEMBER], list(MEMBER)[1:], splits)
        groups[name].compile(resolve_budget(None))
    # On a GPU, moving a model there and back takes a good part of an epoch, so a round has several.
    span = math.gcd(options.epochs, 5) if on_gpu() else 1
    rounds = options.epochs // span
    times = in_turns({name: functools.partial(group.advance, span) for name, group in groups.items()}, rounds)

    print(f"{hardware()}; one model at a time, {options.epochs} epochs. A step includes its share of the test pass.")
    print(
        f"\n{'':<11}{'ms a step':>10}{'parameters':>12}{'working MB':>12}{'accuracy':>10}",
        *(f"s to {g:.0%}" for g in GOALS),
    )
    epoch = {name: statistics.median(took) / span for name, took in times.items()}
    for name, group in groups.items():
        accuracy, working = (
            group.state.history["accuracy"][0],
            group.plan.programs[group.plan.sites[0]].memory_analysis().temp_size_in_bytes,
        )
        reached = [
            f"{(np.argmax(accuracy >= goal) + 1) * epoch[name]:8.2f}" if accuracy.max() >= goal else f"{'never':>8}"
            for goal in GOALS
        ]
        parameters = sum(weight.size for weight in group.state.weights.values())
        step = epoch[name] / group.task.steps_per_epoch * 1e3
        print(f"{name:<11}{step:10.2f}{parameters:12,}{working / 1e6:12.0f}{accuracy[-1]:10.2%}", *reached)
    print()
    for name in list(groups)[1:]:
        target(f"A step of {name} against a dense one", f"{epoch['dense'] / epoch[name]:.1f}x", None, True)


if __name__ == "__main__":
    main()
