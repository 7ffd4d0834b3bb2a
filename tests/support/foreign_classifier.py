"""Classifiers as other people's code would hold them, with a float64 forward pass."""

import numpy as np
from safetensors.numpy import save_file

INPUTS, WIDTH, HIDDEN, CLASSES = 20, 4, 6, 3
X = np.random.default_rng(0).uniform(size=(5, INPUTS))
BODY = {"embed": "embed", "left": "body.left", "right": "body.right", "down": "body.down", "head": "head"}


class Net:
    """`modules` names each role's module, with {} for the layer's number. A role that it lacks is not in the net."""

    def __init__(self, modules, layers=1, biased=("embed", "left", "right", "down", "head"), residual=False):
        self.modules, self.layers, self.residual = modules, layers, residual
        width = WIDTH if "embed" in modules else INPUTS
        hidden = HIDDEN if "down" in modules else width
        shapes = {
            "embed": (width, INPUTS),
            "left": (hidden, width),
            "right": (hidden, width),
            "down": (width, hidden),
            "head": (CLASSES, width),
        }
        rng = np.random.default_rng(1)
        self.state = {}
        for role, module in modules.items():
            for name in dict.fromkeys(module.format(layer) for layer in range(layers)):
                self.state[f"{name}.weight"] = rng.uniform(-0.4, 0.4, shapes[role]).astype(np.float32)
                if role in biased:
                    self.state[f"{name}.bias"] = rng.uniform(-0.4, 0.4, shapes[role][0]).astype(np.float32)

    def __call__(self, x):
        h = self.linear("embed", np.asarray(x, np.float64))
        for layer in range(self.layers):
            output = self.linear("down", self.linear("left", h, layer) * self.linear("right", h, layer), layer)
            h = h + output if self.residual else output
        return self.linear("head", h)

    def linear(self, role, h, layer=0):
        if role not in self.modules:
            return h
        name = self.modules[role].format(layer)
        return h @ self.state[f"{name}.weight"].T + self.state.get(f"{name}.bias", 0)


def saved(state, folder):
    save_file({name: np.ascontiguousarray(array) for name, array in state.items()}, folder / "net.safetensors")
    return folder / "net.safetensors"
