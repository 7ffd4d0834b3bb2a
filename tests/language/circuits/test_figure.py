import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from jaxbil import plots
from jaxbil.language.circuits.circuit import Circuit


@pytest.mark.draws
def test_the_labels_of_crowded_points_cover_no_label_and_no_point():
    rng = np.random.default_rng(0)
    points = np.repeat([[1.0, 0.2], [-1.0, 0.2]], [12, 3], 0) + rng.normal(0, 0.03, (15, 2))
    inputs = pd.DataFrame(points, columns=["v1", "v2"]).assign(input=range(1000, 1015), cluster=[0] * 12 + [1] * 3)
    directions = pd.DataFrame({"label": ["costs $1 or $_", "the same way"], "v1": 0.5, "v2": 0.1})
    circuit = Circuit(0, np.ones(2), inputs, rng.normal(size=(15, 15)), directions, pd.DataFrame(), 0, 0)
    figure = plots.circuit(circuit, names={1000: "$^ a name that is far too long"})
    figure.png()

    grid, plane = figure.axes
    boxes = [Text.get_window_extent(text) for text in plane.texts if 0 < len(text.get_text()) < 5]
    assert len(boxes) == 17
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert not any(box.count_contains(plane.transData.transform(points)) for box in boxes)
    assert all(plane.bbox.count_contains(box.corners()) == 4 for box in boxes)
    assert grid.get_yticklabels()[0].get_text() == r"\$^ a name that is…  1000"
    assert "red raises" in grid.child_axes[0].get_xlabel()
