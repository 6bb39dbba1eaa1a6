"""What the sections of a cfg pair mean, in the oracle's terms. It shares no code with the package."""

from math import isqrt, prod

import numpy as np

from oracle import imaging, ops
from oracle.batch_norm import BatchNorm
from oracle.builder import Builder
from oracle.graph import Outcome
from oracle.rounding import to_bf16

PARAMETER_KEYS = {
    "epsW",
    "epsB",
    "momW",
    "momB",
    "wc",
    "coeff",
    "dropout",
    "pow",
    "keep",
    "smoothing",
    "posWeight",
}
NORMS = ("rnorm", "cnorm", "cmrnorm")
# Both plus the layer's place in the list.
FIRST_DROPOUT_STREAM = 2**16
FIRST_LAYER_STREAM = 2**17
POOLINGS = {"max": "max", "avg": "average", "maxabs": "maxabs"}


def _text(value):
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


class CfgNet(Builder):
    """Takes sections one at a time, with the keys of both files as Python values, and makes up weights."""

    def __init__(self, cases, **options):
        super().__init__(cases, **options)
        self.sections = {}
        self.own_node = {}  # by the name that the parameter file uses, in the order of the layer list
        self.node = {}  # by the name that `inputs` uses: after any `neuron=`
        self.matrices = {}  # (layer, input) to its first use's node
        self.places = {}  # for each param, its key in a state, that of its increments, and their shape

    def files(self):
        """The text of the definition file and of the parameter file."""
        texts = ["", ""]
        for name, keys in self.sections.items():
            is_parameter = PARAMETER_KEYS | ({"scale"} if keys["type"] in NORMS else set())
            for file in (0, 1):
                lines = [f"{k}={_text(v)}" for k, v in keys.items() if (k in is_parameter) == file]
                texts[file] += "\n".join([f"[{name}]", *lines, ""])
        return texts

    def state(self):
        state = {}
        for param, (key, increments, shape) in zip(self.params, self.places.values(), strict=True):
            state[key] = param.weights.reshape(shape)
            if increments:
                state[increments] = np.full(shape, param.increments, np.float32)
        return state

    def outcome(self, costs, state):
        """Of a training pass that gave these costs by name, and left this state."""
        return Outcome(
            costs={self.own_node[name]: values for name, values in costs.items()},
            weights={i: state[key] for i, (key, _, _) in self.places.items()},
            increments={
                i: state[key] if key else np.zeros(shape) for i, (_, key, shape) in self.places.items()
            },
        )

    def is_exact(self, node):
        return np.array_equal(to_bf16(self.values[node]), self.values[node])

    def data_layer(self, name, node):
        self.sections[name] = {"type": "data", "dataIdx": self.nodes[node].op.source}
        self.node[name] = self.own_node[name] = node

    def layer(self, name, **keys):
        self.sections[name] = keys
        inputs = [self.node[source] for source in keys["inputs"]]
        if keys["type"] in ("fc", "sfc", "conv", "local"):
            node = self._weighted(name, keys, inputs)
        elif keys["type"] in ("batchnorm", "layernorm", "groupnorm", "scale"):
            node = self._normalised(name, keys, *inputs)
        elif keys["type"].startswith("cost."):
            node = self._cost(keys, *inputs)
        else:
            node = self._weightless(keys, inputs)
        if keys.get("dropout", 0) > 0:
            node = self.add(ops.Dropout(keys["dropout"], FIRST_DROPOUT_STREAM + len(self.own_node)), node)
        self.nodes[node].name = name
        self.node[name] = self.own_node[name] = node
        if keys["type"] != "neuron" and "neuron" in keys:
            self.attach_neuron(name, keys["neuron"])

    def attach_neuron(self, name, spec):
        """Gives the latest layer the key `neuron`."""
        self.sections[name]["neuron"] = spec
        self.node[name] = self.own_node[f"{name}_neuron"] = self._neuron(self.own_node[name], spec)

    def _neuron(self, x, spec):
        function, _, numbers = spec.rstrip("]").partition("[")
        if function == "ident":
            return self.neuron(x, "linear", 1, 0)
        return self.neuron(x, function, *(map(float, numbers.split(",")) if numbers else ()))

    def _as(self, x, shape):
        return x if self.shape(x) == shape else self.add(ops.Reshape(shape), x)

    def _image(self, x, channels):
        if self.shape(x)[0] == channels:
            return x
        side = isqrt(prod(self.shape(x)) // channels)
        return self._as(x, (channels, side, side))

    def _flat(self, x):
        return self._as(x, (prod(self.shape(x)), 1, 1))

    def _weightless(self, keys, inputs):
        kind, x, stream = keys["type"], inputs[0], FIRST_LAYER_STREAM + len(self.own_node)
        if "channels" in keys or kind.startswith("rgb"):
            x = self._image(x, keys.get("channels", 3))
        if kind in ("eltsum", "eltmax"):
            inputs = [self._as(other, self.shape(x)) for other in inputs]
        channels, height, width = self.shape(x)
        match kind:
            case "neuron":
                return self._neuron(x, keys["neuron"])
            case "pool":
                pooling, count = POOLINGS[keys["pool"]], keys.get("outputsX")
                window = keys["sizeX"], keys["stride"], keys.get("start", 0)
                return self.pool(x, pooling, *window, outputs=count and (count, count))
            case "rnorm":
                op = ops.Norm("pixels", keys["size"], keys["scale"] / keys["size"] ** 2, keys["pow"])
            case "cnorm":
                op = imaging.ContrastNorm(keys["size"], keys["scale"] / keys["size"] ** 2, keys["pow"])
            case "cmrnorm":
                neighbours = "channel_blocks" if keys.get("blocked") else "channels"
                op = ops.Norm(neighbours, keys["size"], keys["scale"] / keys["size"], keys["pow"])
            case "blur":
                op = imaging.Blur(keys["filterSize"], keys["stdev"])
            case "nailbed":
                op = imaging.Nailbed(keys["stride"])
            case "resize":
                op = imaging.Resize(keys["scale"])
            case "rgb2yuv":
                op = imaging.RgbToYuv()
            case "rgb2lab":
                op = imaging.RgbToLab(keys.get("center", False))
            case "softmax":
                op = ops.Softmax()
            case "eltsum":
                return self.sum(*inputs, coefficients=keys.get("coeffs"))
            case "eltmax":
                return self.add(ops.Maximum(), *inputs)
            case "concat" | "pass":
                alike = all(self.shape(other)[1:] == (height, width) for other in inputs)
                return self.concat(*(inputs if alike else map(self._flat, inputs)))
            case "globalpool":
                return self.pool(x, POOLINGS[keys["pool"]], (height, width), 1)
            case "cmpool":
                rows = self._as(x, (1, channels, height * width))
                pooled = self.pool(rows, "max", (keys["size"], 1), (keys["stride"], 1))
                return self._as(pooled, (self.shape(pooled)[1], height, width))
            case "crop":
                rows, columns = (
                    np.eye(width)[keys[start] :][: keys["sizeX"]] for start in ("startY", "startX")
                )
                op = ops.Remap(np.eye(channels), rows, columns)
            case "href":
                op = ops.Remap(np.eye(channels), np.eye(height), np.fliplr(np.eye(width)))
            case "rscale":
                op = ops.Zoom((channels, keys["tgtSize"], keys["tgtSize"]), keys["maxScale"], stream)
            case "dropout2":
                op = ops.Dropout(1 - keys["keep"], stream)
            case "dropout" | "droppath":
                masked = self.add(ops.Dropout(1 - keys["keep"], stream, kind == "droppath"), x)
                return self.neuron(masked, "linear", 1 / keys["keep"])
            case "slice":
                return self.slice(x, keys["start"], keys["end"] - keys["start"])
            case "shuffle":
                op = ops.ChannelShuffle(keys["groups"])
            case "eltprod":
                return self.gate(*inputs)
            case "adaptivepool":
                # A window holds every pixel that overlaps its share of the side.
                count = keys["outputsX"]
                window, pixel = np.indices((count, width))
                overlaps = (pixel * count < (window + 1) * width) & (window * width < (pixel + 1) * count)
                means = overlaps / overlaps.sum(axis=1, keepdims=True)
                op = ops.Remap(np.eye(channels), means, means)
        return self.add(op, x)

    def _cost(self, keys, x, predictions=None):
        match keys["type"]:
            case "cost.sum2":
                return self.add(ops.SquareCost(keys["coeff"]), x)
            case "cost.logreg":
                op = ops.LogisticCost(keys["coeff"], keys.get("smoothing", 0))
            case "cost.crossent":
                op = ops.CrossEntropyCost(keys["coeff"])
            case "cost.bce" | "cost.dce":
                op = ops.BinaryCost(keys["coeff"], keys["posWeight"], counts=keys["type"] == "cost.dce")
        return self.add(op, x, self._flat(predictions))

    def _normalised(self, name, keys, x):
        shape = self.shape(x)[0], 1

        def numbers(key, second_key=None, **rule):
            param = self.param(key, self.rng.uniform(0.5, 1.5, (1, *shape, 1)), **rule)
            self._place(f"{name}/{key}", second_key and f"{name}/{second_key}", shape)
            return param

        kind = keys["type"]
        statistics = [numbers(key, trainable=False) for key in ("mean", "variance") if kind == "batchnorm"]
        scale = numbers("weights/0", "weightsInc/0", **self._rule(*keys["epsW"], *keys["momW"], *keys["wc"]))
        bias = numbers("biases", "biasesInc", **self._rule(keys["epsB"], keys["momB"], 0))
        if kind == "batchnorm":
            return self.add(BatchNorm(*statistics, scale, bias, keys["epsilon"], keep=0.9), x)
        if kind != "scale":
            x = self.group_norm(x, keys.get("groups", 1), kind == "layernorm", keys["epsilon"])
        return self.add(ops.Bias(bias), self.add(ops.Scale(scale), x))

    def _weighted(self, name, keys, inputs):
        products = [self._product(name, keys, index, x) for index, x in enumerate(inputs)]
        total = self.sum(*products) if len(products) > 1 else products[0]
        shared = keys["type"] == "conv" and keys.get("sharedBiases", True)
        node = self.bias(total, per_element=not shared, **self._rule(keys["epsB"], keys["momB"], 0))
        count = self.params[-1].weights.size
        shape = (1, count) if keys["type"] in ("fc", "sfc") else (count, 1)
        self._place(f"{name}/biases", f"{name}/biasesInc", shape)
        return node

    def _product(self, name, keys, index, x):
        own = {key: value[index] for key, value in keys.items() if isinstance(value, list)}
        options = self._rule(own["epsW"], own["momW"], own["wc"])
        options["terms"] = 5 if self.is_exact(x) and keys["type"] != "fc" else np.inf
        if source := own.get("weightSource"):
            lender, _, number = source.rstrip("]").partition("[")
            first_use = self.matrices[lender, int(number or 0)]
            owners_rate = self.params[self.nodes[first_use].op.param].rate
            options = {"shared": first_use, "gradient_scale": own["epsW"] / owners_rate if owners_rate else 0}
        if keys["type"] == "fc":
            node = self.fc(self._flat(x), keys["outputs"], **options)
        elif keys["type"] == "sfc":
            length = prod(self.shape(x)) // keys["parts"]
            node = self.conv(
                self._as(x, (1, keys["parts"], length)), keys["outputs"], (1, length), local=True, **options
            )
        else:
            x, groups = self._image(x, own["channels"]), own.get("groups", 1)
            if own.get("randSparse"):
                listed = keys["initCFunc"].rstrip(")").partition("(")[2].split(",")[index]
                x = self.add(imaging.PickChannels(list(map(int, listed.split()))), x)
            window = own["filterSize"], own.get("padding", 0), own.get("stride", 1)
            local = keys["type"] == "local"
            node = self.conv(x, own["filters"] * groups, *window, groups=groups, local=local, **options)
        self.matrices[name, index] = options.get("shared", node)
        if not source:
            self._rescale(node, min(3, np.abs(self.values[node]).max() + 0.5))
            shape = self.params[-1].weights.shape
            self._place(f"{name}/weights/{index}", f"{name}/weightsInc/{index}", (prod(shape[:3]), shape[3]))
        if keys["type"] == "sfc":
            by_part = np.arange(keys["outputs"] * keys["parts"]).reshape(keys["outputs"], -1).T
            return self.add(imaging.PickChannels(list(by_part.ravel())), self._flat(node))
        return node

    def _place(self, key, increments, shape):
        self.params[-1].name = key
        self.places[len(self.params) - 1] = key, increments, shape

    @staticmethod
    def _rule(rate, momentum, decay):
        return {
            "trainable": rate > 0,
            "rate": rate,
            "momentum": momentum,
            "decay": decay,
            "increments": 2**-10,
        }
