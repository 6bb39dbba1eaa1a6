"""Turns a Net into ops. Layers say what they lower to; this keeps the books, and adds no op that is idle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudaconvnet.engine.program import Node, Param, Program
from cudaconvnet.net import sampling
from cudaconvnet.net.inputs import Shape
from cudaconvnet.net.layers import Data, Matrix, patches
from cudaconvnet.net.layers.keys import faults_of
from cudaconvnet.net.layers.ops import Ops, Window
from cudaconvnet.net.net import Net
from cudaconvnet.net.rates import engine_learning
from cudaconvnet.net.views import views_of

# Lower streams of random numbers belong to the inputs.
FIRST_DROPOUT_STREAM = 1 << 16  # for the key `dropout`
FIRST_LAYER_STREAM = 2 << 16
MIXING_STREAM = 3 << 16
# Eight for each dataIdx, so that layers of one matrix draw alike. The second four are for a case's partner.
FIRST_DATA_STREAM = 4 << 16


def lower(net: Net) -> Program:
    return replace(_Lowering(net).program, variants=list(map(lower, net.early_nets)))


class _Lowering(Ops):
    def __init__(self, net: Net) -> None:
        self.program = Program()
        self._net = net
        self._matrices: dict[Matrix, int] = {}
        self._owners_inputs: dict[Matrix, Shape] = {}
        self._shared: dict[tuple[object, ...], int] = {}
        self._mixer, self._reads_partner = sampling.mixer(net.layers), False
        self._mixed_labels: dict[int, int] = {}
        self.mixes = self._mixer is not None
        for position, layer in enumerate(net.layers):
            self.stream, self._layer = FIRST_LAYER_STREAM + position, layer
            inputs = [self.program.outputs[name] for name in layer.inputs]
            if images := layer.input_images():
                inputs = list(map(self.reshape, inputs, images))
            with faults_of(f"layer {layer.name!r}"):
                node = self._lower_data(layer) if isinstance(layer, Data) else layer.lower(self, inputs)
            if layer.dropout > 0 and not isinstance(layer, Data):
                stream = FIRST_DROPOUT_STREAM + position
                node = self.add("dropout", [node], probability=layer.dropout, stream=stream)
            self.program.outputs[layer.name] = node

    def _lower_data(self, layer: Data) -> int:
        """Mixing reads and augments each case's partner anew, so that no case waits for another."""
        self.stream, self._reads_partner = FIRST_DATA_STREAM + 8 * layer.index, False
        own = layer.lower(self, [])
        if self._mixer is None:
            return own
        self.stream, self._reads_partner = self.stream + 4, True
        both = [own, layer.lower(self, [])]
        image = self._mixer.resampled(self._net.input_shape(self._mixer))
        recipes = patches.mixing_recipes(image, self._mixer.mixup, self._mixer.cutmix)
        options = {"recipes": recipes, "stream": MIXING_STREAM}
        if layer in sampling.label_layers(self._net.layers):
            listed = self.add("mix", both, Shape(3, 1, 1), of="labels", image=image, **options)
            self._mixed_labels[own] = listed
            return own
        if self.shape(own)[1:] == image[1:]:
            return self.add("mix", both, of="images", image=self.shape(own), **options)
        return self.add("mix", both, of="targets", image=image, **options)

    def mixed_labels(self, node: int) -> int:
        return self._mixed_labels.get(node, node)

    def shape(self, node: int) -> Shape:
        return self.program.nodes[node].shape

    def add(self, op: str, inputs: Sequence[int], shape: Shape | None = None, /, **attributes: Any) -> int:
        node = Node(op, self._layer.name, tuple(inputs), shape or self.shape(inputs[0]), attributes)
        self.program.nodes.append(node)
        return len(self.program.nodes) - 1

    def shared(self, op: str, inputs: Sequence[int], shape: Shape) -> int:
        if (meaning := (op, *inputs, shape)) not in self._shared:
            self._shared[meaning] = self.add(op, inputs, shape)
        return self._shared[meaning]

    def input(self) -> int:
        layer, views = self._layer, views_of(self._net)
        assert isinstance(layer, Data)
        shape, viewed = self._net.input_shape(layer), views is not None and views.source == layer.index
        options = layer.input_options(self._net.data.inputs[layer.index], shape, viewed)
        options |= {"partner": self._reads_partner, "balanced_by": sampling.balanced_by(self._net.layers)}
        return self.add("input", [], shape, **options)

    def param(self, key: str, channels: int, taps: int = 1, **extents: int) -> int:
        rule = self._net.rules.get(key)
        learns, learning = (rule.rate > 0, engine_learning(rule)) if rule else (False, {})
        param = Param(key=key, channels=channels, taps=taps, **extents, trainable=learns, learning=learning)
        self.program.params.append(param)
        return len(self.program.params) - 1

    def product(
        self,
        index: int,
        node: int,
        shape: Shape,
        y: Window,
        x: Window,
        groups: int = 1,
        local: bool = False,
        dilation: tuple[int, int] = (1, 1),
    ) -> int:
        layer = self._net.weight_layer(self._layer.name)
        owner = self._net.owner(Matrix(layer.name, index))
        if owner not in self._matrices:
            self._owners_inputs[owner] = self.shape(node)
            self._matrices[owner] = self.param(
                owner.key,
                channels=self.shape(node).channels // groups,
                taps=y[0] * x[0],
                positions=shape.height * shape.width if local else 1,
                filters=shape.channels,
            )
        # Rounded as the engine will, so that scaling all rates alike leaves the program as it was.
        owners_rate = self._net.rules[owner.key].rate
        share = float(np.float32(max(layer.rates[index], 0) / owners_rate)) if owners_rate > 0 else 1.0
        geometry = {"y": y, "x": x, "groups": groups, "local": local}
        geometry |= {"y_dilation": dilation[0], "x_dilation": dilation[1]}
        return self.add(
            "conv", [node], shape, weights=self._matrices[owner], gradient_scale=share, **geometry
        )

    def owners_input(self, index: int) -> Shape | None:
        return self._owners_inputs.get(self._net.owner(Matrix(self._layer.name, index)))
