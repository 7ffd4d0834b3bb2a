"""Print the claims of finished runs as rows for docs/results.md, or with no run the tally of that page's verdicts.

    python scripts/claims_table.py runs/vision runs/noise
    python scripts/claims_table.py

The page shortens the wording, and merges like claims of one verdict into a row that ends with their number.
"""

import argparse
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jaxbil

RESULTS = Path(__file__).parents[1] / "docs" / "results.md"
VERDICTS = {
    "not tested": "The run lacks what the claim needs, or there is no criterion",
    "not comparable": "The data or settings differ from the paper's, or seeds or the control are missing",
    "not reproduced": "No seed meets the criterion",
    "inconclusive": "The control meets it too",
    "mixed": "Only some seeds meet it",
    "reproduced": "Every seed meets it",
}
VERDICT_CELL = re.compile(rf"\| \**({'|'.join(VERDICTS)})[^|]*?(?: \N{{MULTIPLICATION SIGN}}(\d+))? \|$", re.MULTILINE)


def number(value: float | None) -> str:
    if value is None:
        return ""
    if 0 < abs(value) < 0.001:
        return f"{value:.0e}"
    return f"{round(value, 2) + 0.0:g}"  # the sum turns -0 into 0


def row(claim: Mapping[str, Any]) -> str:
    measured = number(claim["mean"])
    if round(claim["std"] or 0, 2):
        measured += f" ± {claim['std']:.2f}"
    control = claim.get("control", "")
    if claim.get("control_mean") is not None:
        control = f"{number(claim['control_mean'])}: {control}"
    verdict = claim["verdict"]
    if verdict in ("mixed", "not comparable"):
        seeds = len(claim["values"])
        verdict += {0: "; not met", seeds: "; met"}.get(claim["met"], f"; met by {claim['met']} of {seeds}")
    if verdict != "reproduced":
        verdict = f"**{verdict}**"
    cells = [
        claim["label"],
        f"{claim['statement']} ({claim['measure']}; {claim['criterion']})",
        number(claim["published"]),
        measured,
        control,
        verdict,
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def tally(page: str) -> str:
    """A row for each verdict, and a column for each table of claims."""
    claims = page.split("\n## The claims\n")[1].split("\n## ")[0]
    counts: dict[str, Counter[str]] = {}
    for section in claims.split("\n### ")[1:]:
        found = counts[section.splitlines()[0]] = Counter()
        for verdict, merged in VERDICT_CELL.findall(section):
            found[verdict] += int(merged or 1)
    counts["All"] = sum(counts.values(), Counter())
    rows = [["Verdict", "Meaning", *counts]]
    rows += [[name, text, *(str(found[name]) for found in counts.values())] for name, text in VERDICTS.items()]
    lines = ["| " + " | ".join(cells) + " |" for cells in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*")
    paths = parser.parse_args().runs
    if not paths:
        print(tally(RESULTS.read_text()))
    for path in paths:
        for claim in jaxbil.load_runs(path).results["claims"]:
            if claim["values"]:
                print(row(claim))


if __name__ == "__main__":
    main()
