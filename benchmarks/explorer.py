"""What explaining every feature costs on stories-lm, and how soon a large explorer opens. It needs Chromium."""

import argparse
import contextlib
import functools
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import hardware, peak_bytes, target
from playwright.sync_api import Browser, Page, sync_playwright
from release import FIRST_RELEASE, unpacked

import jaxbil
from jaxbil.language.saes.sae import SAE
from jaxbil.storage.download import data_folder

MODEL = data_folder("stories-lm").resolve()
STORIES = data_folder("tinystories").resolve()
SAES = {side: MODEL / "scope" / f"2-mlp-{side}-x8-k16" for side in ("in", "out")}
FEATURES = 32_768
FEW_DOCUMENTS = 1700  # a tenth of the training stories


def circuits(out: Path, text: str, *options: object, saes: dict[str, Path] = SAES) -> tuple[float, int]:
    """The seconds and the peak bytes of a whole command, which starts from nothing."""
    shutil.rmtree(out, ignore_errors=True)
    inputs = [MODEL / "model", "--layer", 2, "--sae-in", saes["in"], "--sae-out", saes["out"], "--text", STORIES / text]
    started = time.perf_counter()
    peak, _ = peak_bytes(["-m", "jaxbil", "circuits", *map(str, [*inputs, *options, "--out", out])])
    return time.perf_counter() - started, peak


def whole_command(scratch: Path, rounds: int) -> None:
    released = unpacked(FIRST_RELEASE, scratch / "released")
    run = functools.partial(circuits, scratch / "whole", "valid.jsonl.gz")
    times = []
    for _ in range(1 + rounds):  # the first round fills the cache of compiled programs
        with contextlib.chdir(released):  # Python imports from the working directory first
            before, _ = run()
        times.append([before, run()[0], run("--no-explore")[0]])
        print("First release {:.1f} s, this one {:.1f} s, and {:.1f} s with --no-explore".format(*times[-1]))
    before, explored, without = np.median(times[1:], 0)
    print(f"Medians after the first round: {before:.0f} s, {explored:.0f} s and {without:.0f} s")
    ratio = explored / before
    target("Whole command, against commit c16c109", f"{ratio:.2f}x", "1.5x or less", ratio <= 1.5)


def memory(scratch: Path) -> None:
    few, many = (
        circuits(scratch / "memory", "train.jsonl.gz", "--documents", documents)[1]
        for documents in (FEW_DOCUMENTS, 10 * FEW_DOCUMENTS)
    )
    print(
        f"Peak host memory: {few / 1e9:.2f} GB for {FEW_DOCUMENTS} stories, {many / 1e9:.2f} GB for ten times as many"
    )
    target("Its peak memory at ten times the text", f"{many / few:.2f}x", "under 1.1x", many < 1.1 * few)


def split(source: Path, folder: Path, seed: int) -> Path:
    """Saves an SAE in which each of the source's features has become many similar ones."""
    sae = jaxbil.load_sae(source)
    weights = {name: np.asarray(array) for name, array in sae.weights().items()}
    parents = np.arange(FEATURES) % len(weights["encoder"])
    rows = weights["decoder"][parents]
    rows = rows + rows.std() * np.random.default_rng(seed).standard_normal(rows.shape, np.float32)
    weights.update(encoder=rows, decoder=rows, encoder_bias=np.zeros(FEATURES, np.float32))
    jaxbil.save_model(SAE(sae.config, weights), folder)
    return folder


def until_shown(page: Page, selector: str, text: str, started: float) -> float:
    """The seconds until that text has been painted."""
    page.wait_for_function(
        "([at, text]) => document.querySelector(at)?.textContent.includes(text)", arg=[selector, text]
    )
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - started


def visit(browser: Browser, report: Path, feature: int) -> list[float]:
    """The seconds to open a feature's address with nothing cached, to go on to an input feature, and to search."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(f"{report.as_uri()}#out-{feature}")
        opened = until_shown(page, "#feature h3", f"Output feature {feature}", started)

        started = time.perf_counter()
        page.evaluate(f"location.hash = '#in-{feature}'")
        followed = until_shown(page, "#feature h3", f"Input feature {feature}", started)

        started = time.perf_counter()
        page.fill("#search", "the")
        return [opened, followed, until_shown(page, "#features mark", "the", started)]


def large(scratch: Path) -> None:
    saes = {side: split(source, scratch / f"sae-{side}", seed) for seed, (side, source) in enumerate(SAES.items())}
    run = scratch / "large"
    seconds, peak = circuits(run, "valid.jsonl.gz", "--ranks", 2, saes=saes)
    page_bytes = (run / "report.html").stat().st_size
    pack_bytes = sum(path.stat().st_size for path in (run / "explorer").iterdir())
    print(f"{FEATURES} features on each side: the command takes {seconds:.0f} s and {peak / 1e9:.2f} GB")
    print(f"The page has {page_bytes / 1e6:.1f} MB, and its files {pack_bytes / 1e6:.0f} MB")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        features = np.random.default_rng(0).integers(FEATURES, size=5).tolist()
        opened, followed, searched = np.max([visit(browser, run / "report.html", one) for one in features], 0)
    print(f"The slowest of five visits: {followed:.2f} s to follow a link, and {searched:.2f} s to search")
    target(f"Opening one of {FEATURES:,} features, offline", f"{opened:.2f} s", "about 2 s", opened < 2.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parts = ["whole", "memory", "large"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if not MODEL.exists():
        sys.exit(f"{MODEL} is missing. Set JAXBIL_DATA_DIR to the folder that holds it.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "whole" in options.only:
            whole_command(scratch, options.rounds)
        if "memory" in options.only:
            memory(scratch)
        if "large" in options.only:
            large(scratch)
    print(hardware())  # last, since asking for the hardware takes hold of the device


if __name__ == "__main__":
    main()
