# Initial weights from the layer of the same name in a checkpoint.
from gpumodel import IGPUModel
import numpy as n


def stored(name, path):
    layers = IGPUModel.load_checkpoint(path)["model_state"]["layers"]
    return next(layer for layer in layers if layer["name"] == name)


def makew(name, idx, shape, params=None):
    return n.array(stored(name, params[0])["weights"][idx], dtype=n.single)


def makeb(name, shape, params=None):
    return stored(name, params[0])["biases"]
