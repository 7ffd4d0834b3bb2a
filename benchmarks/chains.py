"""Bond spectra of a deep net, kept factored, against the same with dense cores; and the memory for a wide net."""

import argparse
import statistics
import time

import numpy as np

import jaxbil

LAYERS = 3


def random_chain(width: int) -> jaxbil.Chain:
    """With biases, residual paths and down matrices, which is the most work."""
    generator = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return generator.standard_normal((rows, columns), np.float32) / columns**0.5

    def layer() -> jaxbil.Interaction:
        left, right, out, linear = (matrix(width, width) for _ in range(4))
        return jaxbil.Interaction(left, right, out, np.eye(width, dtype=np.float32) + linear, matrix(1, width)[0])

    layers = [layer() for _ in range(LAYERS)]
    return jaxbil.Chain(matrix(width, max(width, 784)), layers, matrix(10, width), embed_bias=matrix(1, width)[0])


def against_dense_cores(width: int, rounds: int) -> None:
    # Imported here, so that the process whose memory is measured has no PyTorch.
    import torch
    from chains_dense import dense_spectra
    from measure import in_turns, target

    chain = random_chain(width)
    contenders = {
        "bond_spectra": lambda: jaxbil.bond_spectra(chain, covariance=1),
        "truncate": lambda: chain.truncate(tolerance=0.1, covariance=1),
        "float64": lambda: dense_spectra(chain, torch.float64),
        "float32": lambda: dense_spectra(chain, torch.float32),
    }
    results = {name: work() for name, work in contenders.items()}
    times = {name: statistics.median(took) for name, took in in_turns(contenders, rounds).items()}
    print(f"{LAYERS} layers of width {width}:", ", ".join(f"{name} {took:.3f} s" for name, took in times.items()))

    def difference(name: str) -> float:
        pairs = zip(results[name], results["float64"], strict=True)
        return max(np.abs(values - dense).max() / dense[0] for values, dense in pairs)

    ratio = times["float64"] / times["bond_spectra"]
    target(f"Bond spectra at width {width}, against dense cores", f"{ratio:.0f}x", "20x", ratio >= 20)
    target("  against dense cores in float32", f"{times['float32'] / times['bond_spectra']:.0f}x", None, True)
    error = difference("bond_spectra")
    target("  largest difference from dense cores", f"{error:.0e}", "1e-10", error < 1e-10)
    target("  that of dense cores in float32", f"{difference('float32'):.0e}", None, True)


def wide_net(width: int) -> None:
    chain = random_chain(width)
    for name, work in {
        "bond_spectra": jaxbil.bond_spectra,
        "truncate": lambda c, **size: c.truncate(width // 4, **size),
    }.items():
        started = time.perf_counter()
        work(chain, covariance=1)
        print(f"{name} {time.perf_counter() - started:.1f} s", end="; ")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--wide", type=int, default=2048, help="the width at which to measure memory")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return wide_net(options.wide)
    from measure import hardware, peak_bytes, target

    print(hardware())
    against_dense_cores(options.width, options.rounds)
    peak, printed = peak_bytes([__file__, "--child", f"--wide={options.wide}"])
    print(f"Width {options.wide}: {printed} one dense core would take {8 * (options.wide + 1) ** 3 / 1e9:.0f} GB")
    target(f"Peak memory of the process at width {options.wide}", f"{peak / 1e9:.2f} GB", "2 GB", peak < 2e9)


if __name__ == "__main__":
    main()
