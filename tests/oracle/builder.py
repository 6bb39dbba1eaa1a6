"""Builds test graphs with seeded data and weights, by default small integers that bf16 holds exactly."""

from math import prod

import numpy as np

from oracle import ops
from oracle.batch_norm import BatchNorm
from oracle.graph import Graph, Node, Param, Pass, Step
from oracle.rounding import to_bf16


def _pair(value):
    return value if isinstance(value, tuple) else (value, value)


class Builder(Graph):
    """Each method adds nodes and returns the number of the last. Sizes and strides may be (y, x) pairs.

    With `real`, data and weights are dense and normally distributed instead.
    """

    def __init__(self, cases, *, real=False, seed=0):
        super().__init__()
        self.cases, self.real = cases, real
        self.rng = np.random.default_rng(seed)
        self.job = Pass(minibatch=cases)
        self.values = []  # of each node, if the whole batch were one training minibatch

    def shape(self, node):
        return self.values[node].shape[1:]

    def add(self, op, *inputs):
        step = Step(
            graph=self,
            data=self.data,
            weights={i: param.weights.astype(np.float64) for i, param in enumerate(self.params)},
            training=True,
            seed=self.job.seed,
            number=self.job.first_step,
        )
        self.values.append(op.forward(step, *(self.values[i] for i in inputs)))
        shape = (*self.values[-1].shape[1:], 1, 1)[:3]
        kind = getattr(op, "function", type(op).__name__.lower())
        self.nodes.append(Node(f"{kind}{len(self.nodes)}", op, list(inputs), shape))
        return len(self.nodes) - 1

    def param(self, kind, weights, **rule):
        self.params.append(Param(f"{kind}{len(self.nodes)}", weights.astype(np.float32), **rule))
        return len(self.params) - 1

    def signs(self, shape, density=2 / 3):
        return self.rng.choice([-1.0, 1.0], shape) * (self.rng.random(shape) < density)

    def input(self, values, shape=None, **options):
        """`values` is (cases, channels, height, width), of which `shape` is cut out."""
        element = "uint8" if values.dtype == np.uint8 else "float32"
        self.data.append(values.reshape(self.cases, -1).astype(element))
        stored = values.shape[1:]
        return self.add(ops.Input(shape or stored, len(self.data) - 1, element, stored, **options))

    def image(self, shape):
        size = (self.cases, *shape)
        return self.input(to_bf16(self.rng.normal(size=size)) if self.real else self.signs(size))

    def pixels(self, shape, border=0, **options):
        """Bytes with a mean, as the built-in providers give them, to be cropped by `border` on each side."""
        size = (self.cases, shape[0], shape[1] + 2 * border, shape[2] + 2 * border)
        if self.real:
            values, mean, scale = self.rng.integers(0, 256, size), self.rng.uniform(100, 150, shape), 1 / 64
        else:
            values, mean, scale = self.rng.integers(200, 202, size), self.rng.integers(200, 202, shape), 1
        mean = mean.astype(np.float32).ravel()
        return self.input(values.astype(np.uint8), shape, mean=mean, scale=scale, **options)

    def labels(self, values):
        return self.input(np.reshape(values, (self.cases, 1, 1, 1)).astype(np.float32))

    def probe(self, x):
        """Adds a trainable zero to each element. Its gradient shows what flows back to `x`."""
        channels, height, width = self.shape(x)
        return self.add(ops.Bias(self.param("probe", np.zeros((1, channels, height * width, 1))), True), x)

    def bias(self, x, values=None, per_element=False, **rule):
        channels, height, width = self.shape(x)
        shape = (1, channels, height * width if per_element else 1, 1)
        if values is None:
            values = self.rng.normal(0, 0.25, shape) if self.real else self.signs(shape)
        return self.add(ops.Bias(self.param("bias", np.reshape(values, shape), **rule), per_element), x)

    def scale(self, x, **rule):
        shape = (1, self.shape(x)[0], 1, 1)
        values = self.rng.normal(0, 1, shape) if self.real else self.rng.choice([-2, -1, 1, 2], shape)
        return self.add(ops.Scale(self.param("scale", values, **rule)), x)

    def weights(self, shape, terms):
        """Integer weights are sparse: each filter sums about `terms` inputs, and every filter has one."""
        fan_in = shape[1] * shape[2]
        if self.real:
            return self.rng.normal(0, np.sqrt(1.5 / fan_in), shape)
        weights = self.signs(shape, min(terms / fan_in, 0.8))
        channels, taps = (self.rng.integers(count, size=shape[3]) for count in shape[1:3])
        weights[:, channels, taps, np.arange(shape[3])] = self.signs(shape[3], 1)
        return weights

    def conv(
        self, x, filters, size, pad=0, stride=1, *, groups=1, local=False, terms=400, factor=1, **options
    ):
        """`options` are `shared`, a Conv node whose weights to use, `gradient_scale`, `dilation`,
        and fields of Param.
        """
        channels, *sides = self.shape(x)
        windows = [(k, s, -p) for k, s, p in zip(_pair(size), _pair(stride), _pair(pad), strict=True)]
        dilations = _pair(options.pop("dilation", 1))
        outputs = [
            1 - (1 + (k - 1) * d - side + 2 * start) // s
            for side, (k, s, start), d in zip(sides, windows, dilations, strict=True)
        ]
        shared, scale = options.pop("shared", None), options.pop("gradient_scale", 1.0)
        if shared is None:
            shape = (prod(outputs) if local else 1, channels // groups, prod(_pair(size)), filters)
            param = self.param("conv", factor * self.weights(shape, terms), **options)
        else:
            param = self.nodes[shared].op.param
        return self.add(ops.Conv((filters, *outputs), param, *windows, groups, local, scale, *dilations), x)

    def fc(self, x, outputs, **options):
        return self.conv(x, outputs, self.shape(x)[1:], **options)

    def pool(self, x, pooling, size, stride, start=0, outputs=None, one_winner=False):
        channels, *sides = self.shape(x)
        windows = list(zip(_pair(size), _pair(stride), _pair(start), strict=True))
        covering = [1 - (k - side + first) // s for side, (k, s, first) in zip(sides, windows, strict=True)]
        return self.add(ops.Pool((channels, *(outputs or covering)), pooling, *windows, one_winner), x)

    def batch_norm(self, x, *, scale=True, bias=True, epsilon=2.0**-16, keep=0.625, frozen=False):
        def numbers(kind, low, high, **rule):
            return self.param(kind, self.rng.uniform(low, high, (1, self.shape(x)[0], 1, 1)), **rule)

        statistics = numbers("mean", -1, 1, trainable=False), numbers("variance", 0.5, 2, trainable=False)
        learnt = numbers("scale", 0.5, 1.5) if scale else None, numbers("shift", -1, 1) if bias else None
        return self.add(BatchNorm(*statistics, *learnt, epsilon, keep, frozen), x)

    def neuron(self, x, function, a=0.0, b=0.0):
        return self.add(ops.Neuron(function, float(np.float32(a)), float(np.float32(b))), x)

    def relu(self, x):
        return self.neuron(x, "relu")

    def biased_relu(self, x):
        """Where `x` gets rounded, each bias puts the kink in a wide gap between that channel's values."""
        values = self.values[x]
        if np.array_equal(to_bf16(values), values) or values[:, 0].size < 4:
            return self.relu(self.bias(x))
        ordered = np.sort(values.swapaxes(0, 1).reshape(values.shape[1], -1))
        middle = ordered[:, ordered.shape[1] // 4 : -(ordered.shape[1] // 4)]
        widest, channels = np.diff(middle).argmax(axis=1), np.arange(len(middle))
        low, high = middle[channels, widest], middle[channels, widest + 1]
        return self.relu(self.bias(x, np.where(low < high, -(low + high) / 2, 0.5 - low)))

    def dropout(self, x, probability, whole_cases=False):
        return self.add(ops.Dropout(probability, 2**16 + len(self.nodes), whole_cases), x)

    def group_norm(self, x, groups=1, per_pixel=False, epsilon=2.0**-10):
        return self.add(ops.GroupNorm(groups, per_pixel, epsilon), x)

    def gate(self, x, gate):
        return self.add(ops.Gate(), x, gate)

    def shuffle(self, x, groups):
        return self.add(ops.ChannelShuffle(groups), x)

    def sum(self, *inputs, coefficients=None):
        return self.add(ops.Sum(coefficients or [1.0] * len(inputs)), *inputs)

    def concat(self, *inputs):
        channels = sum(self.shape(x)[0] for x in inputs)
        return self.add(ops.Concat((channels, *self.shape(inputs[0])[1:])), *inputs)

    def slice(self, x, first, count):
        return self.add(ops.Slice((count, *self.shape(x)[1:]), first), x)

    def square_cost(self, x, coefficient=0.5):
        return self.add(ops.SquareCost(coefficient), x)

    def logistic_cost(self, logits, labels=None, coefficient=1.0, **options):
        if labels is None:
            labels = self.rng.integers(self.shape(logits)[0], size=self.cases)
        probabilities = self.add(ops.Softmax(), logits)
        return self.add(ops.LogisticCost(coefficient, **options), self.labels(labels), probabilities)

    def classifier(self, x, classes=10, coefficient=1.0):
        """fc, bias, softmax and cost, with logits of ordinary size."""
        product = self.fc(x, classes, terms=np.inf)
        self._rescale(product, 3)
        return self.logistic_cost(self.bias(product), coefficient=coefficient)

    def exact_classifier(self, x, classes=10, coefficient=1.0):
        """As `classifier`, but a bias makes class 0 certain, and it is always wrong.

        The logits' gradient is then 1 at the label, -1 at class 0 and negligible elsewhere. So `x` gets the
        difference of two columns of weights, and the weights' gradient shows `x`, all without rounding.
        """
        product = self.fc(x, classes, terms=np.inf)
        self._rescale(product, 6)
        logits = self.bias(product, 56.0 * (np.arange(classes) == 0))
        return self.logistic_cost(logits, 1 + self.rng.permutation(self.cases) % (classes - 1), coefficient)

    def _rescale(self, conv, limit):
        """Scales a Conv's weights by the power of two that brings its values within `limit`."""
        factor = 2.0 ** np.floor(np.log2(limit / max(np.abs(self.values[conv]).max(), 1e-3)))
        self.params[self.nodes[conv].op.param].weights *= factor
        self.values[conv] = self.values[conv] * factor
