"""A test pass in float64 loops, straight from the cfg keys and in the original's layouts.

It shares no code with the package, and knows nothing of ops, so it checks parsing, shapes and lowering.
Tensors are (cases, features), and images square.
"""

import math
import re
from itertools import product

import numpy as np

NEURONS = {
    "ident": lambda x: x,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "brelu": lambda x, a: np.minimum(a, np.maximum(x, 0)),
    "softrelu": lambda x: np.where(x > 4, x, np.logaddexp(0, x)),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "linear": lambda x, a, b: a * x + b,
}


def neuron(spec, x):
    name, *numbers = re.findall(r"[^][,]+", spec)
    return NEURONS[name](x, *map(float, numbers))


def image(x, channels):
    side = math.isqrt(x.shape[1] // int(channels))
    return x.reshape(len(x), int(channels), side, side), side


def clipped(first, size):
    return slice(max(0, first), max(0, first + size))


def grid(side, value_at):
    """Stacks (cases, channels) values into an image."""
    return np.stack([value_at(y, x) for y, x in product(range(side), repeat=2)], axis=-1)


def filtered(keys, index, x, weights, connections):
    def key(name, default=None):
        values = keys.get(name, default).split(",")
        return int(values[index % len(values)])

    x, side = image(x, key("channels"))
    size, padding, stride, groups = (
        key("filterSize"),
        key("padding", "0"),
        key("stride", "1"),
        key("groups", "1"),
    )
    modules, filters = 1 + math.ceil((side + 2 * padding - size) / stride), key("filters")
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding + stride), (padding, padding + stride)])
    reads = np.reshape(connections or range(x.shape[1]), (groups, -1))
    weights = weights.reshape(-1, reads.shape[1] * size * size, groups, filters)

    def at(my, mx):
        patch = x[:, :, my * stride : my * stride + size, mx * stride : mx * stride + size]
        here = weights[my * modules + mx if keys["type"] == "local" else 0]
        return np.hstack([patch[:, reads[q]].reshape(len(x), -1) @ here[:, q] for q in range(groups)])

    return grid(modules, at)


def pool(keys, x):
    x, side = image(x, keys["channels"])
    size, stride, start = int(keys["sizeX"]), int(keys["stride"]), int(keys.get("start", 0))
    count = int(keys.get("outputsX", 0)) or 1 + math.ceil((side - start - size) / stride)
    take = np.max if keys["pool"] == "max" else np.mean
    spans = [clipped(start + o * stride, size) for o in range(count)]
    return grid(count, lambda i, j: take(x[:, :, spans[i], spans[j]], axis=(2, 3)))


def norm(keys, x):
    x, side = image(x, keys["channels"])
    n, scale = int(keys["size"]), float(keys["scale"])

    def over_windows(take, values):
        spans = [clipped(i - n // 2, n) for i in range(side)]
        return grid(side, lambda i, j: take(values[:, :, spans[i], spans[j]], axis=(2, 3))).reshape(x.shape)

    if keys["type"] == "cmrnorm":
        firsts = [n * (c // n) if keys.get("blocked") == "1" else c - n // 2 for c in range(x.shape[1])]
        sums = np.stack([np.square(x[:, clipped(first, n)]).sum(axis=1) for first in firsts], axis=1) / n
    else:
        u = x - over_windows(np.mean, x) if keys["type"] == "cnorm" else x
        sums = over_windows(np.sum, u * u) / n**2
    return x * (1 + scale * sums) ** -float(keys["pow"])


def blur(keys, x):
    x, side = image(x, keys["channels"])
    size, r = int(keys["filterSize"]), int(keys["filterSize"]) // 2
    taps = np.array([math.exp(-((i - r) ** 2) / (2 * float(keys["stdev"]) ** 2)) for i in range(size)])
    x = np.pad(x, [(0, 0), (0, 0), (r, r), (r, r)])
    return grid(side, lambda i, j: x[:, :, i : i + size, j : j + size] @ taps @ taps / taps.sum() ** 2)


def nailbed(keys, x):
    x, side = image(x, keys["channels"])
    stride = int(keys["stride"])
    count = math.ceil(side / stride)
    start = (side - stride * (count - 1)) // 2
    return grid(count, lambda i, j: x[:, :, start + i * stride, start + j * stride])


def resize(keys, x):
    x, side = image(x, keys["channels"])
    scale = float(keys["scale"])
    count = math.floor(side / scale)

    def neighbours(o):
        position = min(max(o * scale + (side - count * scale) / 2, 0), side - 1.01)
        return (int(position), 1 - position % 1), (int(position) + 1, position % 1)

    return grid(
        count, lambda i, j: sum(v * w * x[:, :, p, q] for (p, v), (q, w) in product(*map(neighbours, (i, j))))
    )


def rgb2yuv(keys, x):
    r, g, b = np.split(x, 3, axis=1)
    y = 0.2126 * r + 0.7152 * g + 0.0722 * b
    return np.hstack([y, -0.09991 * r - 0.33609 * g + 0.436 * b, 0.615 * r - 0.55861 * g - 0.05639 * b])


def rgb2lab(keys, x):
    r, g, b = np.split(x, 3, axis=1)
    hx, hy, hz = (
        np.where(v > 0.0088564517, np.abs(v) ** 0.3333, 7.787037 * v + 0.13793103)
        for v in (0.49 * r + 0.31 * g + 0.2 * b, 0.17697 * r + 0.8124 * g + 0.01063 * b, 0.01 * g + 0.99 * b)
    )
    return np.hstack([116 * hy - 16 - 50 * int(keys.get("center", 0)), 500 * (hx - hy), 200 * (hy - hz)])


def softmax(keys, x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def eltsum(keys, *inputs):
    factors = keys["coeffs"].split(",") if "coeffs" in keys else [1] * len(inputs)
    return sum(float(factor) * x for factor, x in zip(factors, inputs, strict=True))


def logreg(keys, labels, probabilities):
    right = np.take_along_axis(probabilities, labels.astype(int), axis=1)
    top = probabilities.max(axis=1, keepdims=True)
    return np.hstack([-np.log(right), 1 - (right == top) / (probabilities == top).sum(axis=1, keepdims=True)])


FIXED_LAYERS = {
    **{function.__name__: function for function in (pool, blur, nailbed, resize, rgb2yuv, rgb2lab)},
    **dict.fromkeys(["rnorm", "cnorm", "cmrnorm"], norm),
    "softmax": softmax,
    "eltsum": eltsum,
    "eltmax": lambda keys, *inputs: np.max(inputs, axis=0),
    "neuron": lambda keys, x: neuron(keys["neuron"], x),
    "cost.logreg": logreg,
    "cost.sum2": lambda keys, x: np.square(x).sum(axis=1, keepdims=True),
}


def weighted(name, keys, inputs, state, connections):
    total = 0
    for index, x in enumerate(inputs):
        source = keys["weightSource"].split(",")[index] if "weightSource" in keys else ""
        owner, *which = re.findall(r"[^][]+", source or f"{name}[{index}]")
        weights = state[f"{owner}/weights/{which[0] if which else 0}"]
        if keys["type"] == "fc":
            total += (x @ weights)[:, :, None]
        else:
            total += filtered(
                keys, index, x, weights, connections[name][index] if name in connections else ()
            )
    return total + state[f"{name}/biases"].reshape(total.shape[1], -1)


def forward(sections, state, data, connections):
    """Every layer's output, and for a cost each case's values. `connections` are those of randSparse layers."""
    values, activated = {}, {}
    for name, (definition, parameters) in sections.items():
        keys = definition | parameters
        inputs = [activated[source] for source in keys.get("inputs", "").split(",") if source]
        if keys["type"] == "data":
            y = data[int(keys["dataIdx"])].astype(np.float64)
        elif keys["type"] in FIXED_LAYERS:
            y = FIXED_LAYERS[keys["type"]](keys, *inputs)
        else:
            y = weighted(name, keys, inputs, state, connections)
        values[name] = activated[name] = y.reshape(len(y), -1) * (1 - float(keys.get("dropout", 0)))
        if "neuron" in keys and keys["type"] != "neuron":
            values[f"{name}_neuron"] = activated[name] = neuron(keys["neuron"], values[name])
    return values
