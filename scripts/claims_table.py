"""Print the claims of finished runs as rows of the table that opens docs/results.md.

python scripts/claims_table.py runs/vision runs/noise
"""

import argparse
from collections.abc import Mapping
from typing import Any

import jaxbil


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
        verdict += f"; met by {claim['met']} of {len(claim['values'])}"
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    for path in parser.parse_args().runs:
        for claim in jaxbil.load_runs(path).results["claims"]:
            if claim["values"]:
                print(row(claim))


if __name__ == "__main__":
    main()
