"""Seeded random cfg pairs, with every layer type, several inputs, consumers and costs.

Rounding that moves a value across a kink (a ReLU's, or a maximum's) changes a gradient outright, and would
force a wide tolerance. So unless a net is `real`, kinks only ever get values that bf16 holds exactly.
"""

import functools
from math import isqrt, prod

import numpy as np

from oracle.compare import TIE_BREAKS, Expectation
from oracle.graph import Pass
from oracle.layers import CfgNet

CASES = 3
SHARP = {"bf16": 0.04, "fp32": 0.001}  # the widest tolerance that a net may need, as a share of a tensor
KINKED_NEURONS = ["relu", "relu", "relu", "abs", "brelu[1.5]", "softrelu"]
SMOOTH_NEURONS = ["logistic", "tanh[1.5,0.5]", "linear[-0.5,1]", "square", "ident"]
EXACT_KINDS = ["conv", "conv", "conv", "local", "max", "max", "eltmax", "eltsum", "nailbed", "neuron", "twin"]
ROUNDING_KINDS = ["conv", "local", "avg", "rnorm", "cnorm", "cmrnorm", "blur", "resize", "rgb2yuv", "rgb2lab"]
ROUNDING_KINDS += [
    "avg",
    "rnorm",
    "cmrnorm",
    "cmrnorm",
    "blur",
    "softmax",
    "sqrt",
    "eltsum",
    "neuron",
    "fc",
    "twin",
]
# What cuda-convnet lacked. Every third seed mixes these in.
NEWER_EXACT_KINDS = ["concat", "pass", "cmpool", "maxabs", "crop", "href", "dropout", "dropout2"]
NEWER_ROUNDING_KINDS = ["concat", "sfc", "rscale", "globalpool", "batchnorm", "batchnorm", "log"]
NEWER_NEURONS = ["gelu", "gelu", "silu", "drelu[0.5]"]
# Of every SEEDS seeds, those from FIRST_MODERN_SEED on mix these in.
SEEDS, FIRST_MODERN_SEED = 48, 36
MODERN_EXACT_KINDS = ["droppath", "slice", "shuffle", "eltprod"]
MODERN_ROUNDING_KINDS = ["scale", "adaptivepool", "excitation", *2 * ["layernorm", "groupnorm"]]


class _Grower:
    """Each `grow_` method adds a layer on top of `x`, or adds nothing if none of its kind fits there."""

    def __init__(self, seed, real, newer, modern):
        self.net, self.real, self.newer = CfgNet(CASES, real=real, seed=seed), real, newer
        self.modern, self.rng = modern, self.net.rng
        self.loose = []  # layers that nothing consumes yet

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def shape(self, name):
        return self.net.shape(self.net.node[name])

    def may_kink(self, name):
        return self.real or self.net.is_exact(self.net.node[name])

    def layers(self):
        return [
            name
            for name, keys in self.net.sections.items()
            if name not in ("labels", "targets") and "coeff" not in keys
        ]

    def add(self, kind, /, *inputs, plain=False, **keys):
        name = f"{kind.removeprefix('cost.')}{len(self.net.sections)}"
        if not plain and self.chance(0.15):
            keys["dropout"] = self.pick([0.25, 0.5])
        self.net.layer(name, type=kind, inputs=list(inputs), **keys)
        if not plain and kind != "neuron" and self.chance(0.6 if "epsW" in keys else 0.15):
            self.net.attach_neuron(name, self.neuron_for(name))
        self.loose = [other for other in self.loose if other not in inputs] + [name] * ("coeff" not in keys)
        return name

    def neuron_for(self, name):
        if self.newer and self.chance(0.2):
            return self.pick(NEWER_NEURONS)
        return self.pick(KINKED_NEURONS if self.may_kink(name) and self.chance(0.85) else SMOOTH_NEURONS)

    def image(self, x):
        """Channels and side. Now and then the same values are read as another image."""
        size, (channels, side, _) = prod(self.shape(x)), self.shape(x)
        if self.chance(0.1):
            side = (
                self.pick(s for s in range(1, isqrt(size) + 1) if size % (s * s) == 0 and size <= 40 * s * s)
                if channels <= 40
                else side
            )
        return size // side**2, side

    def rules(self, count):
        def each(options):
            return [self.pick(options) for _ in range(count)]

        rates = [0.125, 0.25, 0.5, 0.5, 0.5, 0.5, 0.5, 0]
        rules = {"epsW": each(rates), "momW": each([0, 0.5, 0.9]), "wc": each([0, 0.004, -1])}
        return rules | {"epsB": self.pick(rates), "momB": self.pick([0, 0.9]), "initW": [0.1] * count}

    def peers(self, x, alike, most):
        """`x` and some other layers, or `x` again, that are `alike`."""
        others = [name for name in self.layers() if alike(name)]
        return [x, *(self.pick(others) for _ in range(self.rng.integers(most)))]

    def grow_conv(self, x, kind="conv"):
        channels, side = self.image(x)
        size, padding = self.pick([(1, 0), (2, 0), (3, 0), (3, 1), (3, 1), (3, 1), (4, 1), (5, 2), (5, 2)])
        if size > side + 2 * padding:
            return
        inputs = (
            self.peers(x, lambda name: self.shape(name)[1] == side, 2)
            if self.chance(0.4) and side == self.shape(x)[1]
            else [x]
        )
        filters, stride = self.pick([3, 3, 6, 8, 12, 16, 16, 20]), self.pick([1, 1, 1, 2])
        columns = []
        for name in inputs:
            own = channels if name == x else self.shape(name)[0]
            groups = self.pick([1, 1, *(g for g in (2, 3, 4) if own % g == filters % g == 0)])
            rounds = self.pick([0, 1, groups]) if groups > 1 else 0  # of randSparse, through all channels
            picked = " ".join(str(c) for _ in range(rounds) for c in self.rng.permutation(own))
            columns.append(
                (own, groups, filters // groups, rounds > 0, max(rounds, 1) * own // groups, picked)
            )
        *lists, filter_channels, picked = map(list, zip(*columns, strict=True))
        keys = dict(zip(("channels", "groups", "filters", "randSparse"), lists, strict=True))
        if any(picked):
            keys["filterChannels"] = filter_channels
            keys["initCFunc"] = f"listed_connections.pick({','.join(picked)})"
        if kind == "conv":
            keys |= {"partialSum": 1, "sharedBiases": self.chance(0.8)}
        count = len(inputs)
        window = {"filterSize": [size] * count, "padding": [padding] * count, "stride": [stride] * count}
        self.add(kind, *inputs, **keys, **window, **self.rules(count))

    def grow_local(self, x):
        self.grow_conv(x, "local")

    def grow_fc(self, x):
        inputs = self.peers(x, lambda name: True, 2)
        keys = {"weightSource": ["", f"fc{len(self.net.sections)}[0]"]} if inputs == [x, x] else {}
        self.add("fc", *inputs, outputs=self.pick([12, 16, 27, 32]), **keys, **self.rules(len(inputs)))

    def grow_twin(self, x):
        """A copy of a weight layer that borrows its matrices, on other inputs where there are any."""
        lenders = [
            name for name, keys in self.net.sections.items() if keys["type"] in ("fc", "conv", "local")
        ]
        if not lenders:
            return
        lender = self.pick(lenders)
        keys = {
            key: value for key, value in self.net.sections[lender].items() if key not in ("neuron", "dropout")
        }
        inputs = [
            self.pick(name for name in self.layers() if self.shape(name) == self.shape(source))
            for source in keys.pop("inputs")
        ]
        keys |= self.rules(len(inputs)) | {"weightSource": [f"{lender}[{i}]" for i in range(len(inputs))]}
        self.add(keys.pop("type"), *inputs, **keys)

    def grow_avg(self, x, pooling="avg"):
        channels, side = self.image(x)
        size, stride, start = self.pick([(2, 2, 0), (3, 2, 0), (3, 2, 0), (3, 1, -1), (3, 2, -1), (2, 1, 1)])
        if size + start <= side and size <= side:
            keys = {"outputsX": 2} if side > 4 and self.chance(0.1) else {}
            self.add(
                "pool", x, pool=pooling, channels=channels, sizeX=size, stride=stride, start=start, **keys
            )

    def grow_max(self, x):
        if self.may_kink(x):
            self.grow_avg(x, "max")

    def _norm(self, kind, x, channels, most, **keys):
        if most >= 2:
            size = self.pick(range(2, min(most, 5) + 1))
            self.add(
                kind, x, channels=channels, size=size, scale=0.5, pow=self.pick([0.5, 0.75, 1.1]), **keys
            )

    def grow_rnorm(self, x):
        self._norm("rnorm", x, *self.image(x))

    def grow_cnorm(self, x):
        self._norm("cnorm", x, *self.image(x))

    def grow_cmrnorm(self, x):
        channels, _ = self.image(x)
        self._norm("cmrnorm", x, channels, channels, blocked=self.chance(0.3))

    def grow_blur(self, x):
        channels, side = self.image(x)
        if (size := self.pick([3, 3, 5, 7])) <= side:
            self.add("blur", x, channels=channels, filterSize=size, stdev=self.pick([0.6, 1, 2]))

    def grow_nailbed(self, x):
        channels, side = self.image(x)
        if side > 4:
            self.add("nailbed", x, channels=channels, stride=self.pick([2, 2, 3]))

    def grow_resize(self, x):
        channels, side = self.image(x)
        if 3 <= side <= 10:
            self.add("resize", x, channels=channels, scale=self.pick([0.75, 1.25, 1.5, 2]))

    def _colours(self):
        return self.pick(name for name in self.layers() if self.shape(name)[0] == 3)

    def grow_rgb2yuv(self, x):
        self.add("rgb2yuv", self._colours())

    def grow_rgb2lab(self, x):
        colours = self.add("neuron", self._colours(), plain=True, neuron="square")
        lab = self.add("rgb2lab", colours, plain=True, center=self.chance(0.5))
        self.add("eltsum", lab, coeffs=[1 / 64])

    def grow_softmax(self, x):
        self.add("eltsum", self.add("softmax", x, plain=True), coeffs=[prod(self.shape(x)) // 2])

    def grow_sqrt(self, x):
        self.add("neuron", self.add("neuron", x, plain=True, neuron="logistic"), neuron="sqrt")

    def grow_neuron(self, x):
        self.add("neuron", x, neuron=self.neuron_for(x))

    def grow_eltsum(self, x):
        inputs = self.peers(x, lambda name: prod(self.shape(name)) == prod(self.shape(x)), 3)
        self.add("eltsum", *inputs, coeffs=[self.pick([1, 1, -0.5, 2]) for _ in inputs])

    def grow_eltmax(self, x):
        others = [name for name in self.layers() if prod(self.shape(name)) == prod(self.shape(x))]
        others = [name for name in others if name != x and self.may_kink(name)]
        if others and self.may_kink(x):
            self.add("eltmax", x, self.pick(others))

    def grow_concat(self, x, kind="concat"):
        same_side = self.chance(0.8)
        self.add(
            kind, *self.peers(x, lambda name: not same_side or self.shape(name)[1] == self.shape(x)[1], 4)
        )

    def grow_pass(self, x):
        self.grow_concat(x, "pass")

    def grow_cmpool(self, x):
        channels, _ = self.image(x)
        if self.may_kink(x) and channels > 3:
            self.add("cmpool", x, channels=channels, size=self.pick([2, 3]), stride=self.pick([1, 2]))

    def grow_maxabs(self, x):
        if self.may_kink(x):
            self.grow_avg(x, "maxabs")

    def grow_globalpool(self, x):
        self.add("globalpool", x, channels=self.shape(x)[0], pool="max" if self.may_kink(x) else "avg")

    def grow_crop(self, x):
        channels, side = self.image(x)
        if side > 3:
            corner = {start: self.pick(range(3)) for start in ("startX", "startY")}
            self.add("crop", x, channels=channels, sizeX=side - 2, **corner)

    def grow_href(self, x):
        self.add("href", x, channels=self.image(x)[0])

    def grow_rscale(self, x):
        self.add(
            "rscale", "data", channels=3, maxScale=1.5, tgtSize=self.shape("data")[1] - self.pick(range(3))
        )

    def grow_dropout(self, x):
        self.add("dropout", x, keep=0.5)

    def grow_dropout2(self, x):
        self.add("dropout2", x, keep=0.75)

    def grow_sfc(self, x):
        parts = self.pick(count for count in (1, 2, 3, 4) if prod(self.shape(x)) % count == 0)
        self.add("sfc", x, outputs=self.pick([4, 9]), parts=parts, **self.rules(1))

    def grow_batchnorm(self, x):
        self.add("batchnorm", x, epsilon=0.25, **self.rules(1))

    def divisor(self, x):
        return self.pick(count for count in (1, 2, 3, 4) if self.shape(x)[0] % count == 0)

    def grow_scale(self, x):
        self.add("scale", x, bias=1, **self.rules(1))

    def grow_layernorm(self, x):
        self.add("layernorm", x, epsilon=0.25, **self.rules(1))

    def grow_groupnorm(self, x):
        self.add("groupnorm", x, groups=self.divisor(x), epsilon=0.25, **self.rules(1))

    def grow_droppath(self, x):
        self.add("droppath", x, keep=0.75)

    def grow_slice(self, x):
        if (channels := self.shape(x)[0]) > 4:
            self.add("slice", x, start=self.pick(range(3)), end=channels - self.pick(range(2)))

    def grow_shuffle(self, x):
        self.add("shuffle", x, groups=self.divisor(x))

    def grow_eltprod(self, x):
        self.add("eltprod", x, self.pick(name for name in self.layers() if self.shape(name) == self.shape(x)))

    def grow_excitation(self, x):
        squeezed = self.add("globalpool", x, plain=True, channels=self.shape(x)[0], pool="avg")
        self.add("eltprod", x, self.add("neuron", squeezed, plain=True, neuron="logistic"))

    def grow_adaptivepool(self, x):
        self.add("adaptivepool", x, channels=self.shape(x)[0], outputsX=self.pick([2, 3, 5]))

    def grow_log(self, x):
        self.add("neuron", self.add("neuron", x, plain=True, neuron="logistic"), neuron="log[0.25]")

    def add_target_cost(self, logits, probabilities):
        targets = self.rng.integers(2, size=(CASES, *self.shape(logits)))
        self.net.data_layer("targets", self.net.input(targets))
        kind = self.pick(["cost.crossent", "cost.bce", "cost.dce"])
        if kind == "cost.crossent":
            self.add(kind, "targets", probabilities, plain=True, coeff=0.25)
        else:
            predictions = self.add("neuron", logits, plain=True, neuron="logistic")
            self.add(kind, "targets", predictions, plain=True, coeff=0.25, posWeight=2)

    def grow(self, kinds, count):
        wanted = len(self.net.sections) + count
        while len(self.net.sections) < wanted:
            x = self.loose[-1] if self.chance(0.8) else self.pick(self.layers())
            getattr(self, f"grow_{self.pick(kinds)}")(x)

    def build(self):
        net, side, classes = self.net, self.pick([6, 7, 8, 9, 12]), self.pick([2, 5, 10])
        net.data_layer("data", net.pixels((3, side, side)))
        net.data_layer("labels", net.labels(self.rng.integers(classes, size=CASES)))
        self.loose = ["data"]
        if self.chance(0.25):
            net.data_layer("more", net.image((self.pick([1, 4, 5]), side, side)))
            self.loose.insert(0, "more")
        self.grow(["conv"], 1)
        exact = EXACT_KINDS + 3 * self.newer * NEWER_EXACT_KINDS + 3 * self.modern * MODERN_EXACT_KINDS
        rounding = (
            ROUNDING_KINDS + 5 * self.newer * NEWER_ROUNDING_KINDS + 8 * self.modern * MODERN_ROUNDING_KINDS
        )
        for kinds in [exact + rounding] * 2 if self.real else [exact, rounding]:
            self.grow(kinds, self.rng.integers(2, 5))
        ends = self.loose
        if self.chance(0.4):
            self.add(
                "cost.sum2", self.pick(self.layers()), plain=True, coeff=self.pick([1 / 256, -1 / 512, 0])
            )
        ends = self.loose or ends
        logits = self.add("fc", *ends, plain=True, outputs=classes, **self.rules(len(ends)))
        probabilities = self.add("softmax", logits, plain=True)
        keys = {"smoothing": self.pick([0, 0.25])} if self.newer else {}
        self.add("cost.logreg", "labels", probabilities, plain=True, coeff=self.pick([1, 1, 0.5]), **keys)
        if self.newer and self.chance(0.7):
            self.add_target_cost(logits, probabilities)
        if self.chance(0.2):
            self.add("cost.sum2", probabilities, plain=True, coeff=0.25)
        return net


def training_pass():
    return Pass(mode="train", minibatch=CASES)


@functools.cache
def random_net(seed, real=False):
    """The first net of this seed that can be checked sharply: in float32 if it is `real`, or else in bf16."""
    precision, tie_break = ("fp32", None) if real else ("bf16", TIE_BREAKS[0])
    for attempt in range(100):
        with np.errstate(all="ignore"):
            net = _Grower(
                [seed, attempt], real, newer=seed % 3 == 2, modern=seed % SEEDS >= FIRST_MODERN_SEED
            ).build()
            if Expectation(net, training_pass(), precision, tie_break).is_sharp(SHARP[precision]):
                return net
    raise AssertionError(f"seed {seed} gives no net that can be checked sharply")
