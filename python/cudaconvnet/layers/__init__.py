"""The layer types. Each is declared once; parsing, messages and docs/layers.md derive from that."""

from .base import LAYER_TYPES, ImageLayer, Layer, keys_of
from .costs import Cost, LogisticCost, SquareCost
from .elementwise import Activation, Data, ElementMaximum, ElementSum, Neuron, Softmax
from .imaging import Blur, ColourSpace, Nailbed, Resize, RgbToLab, RgbToYuv
from .weighted import Convolution, FilterLayer, FullyConnected, Local, Matrix, WeightLayer
from .windows import ContrastNorm, CrossMapNorm, Norm, Pool, ResponseNorm

__all__ = [
    "LAYER_TYPES",
    "Activation",
    "Blur",
    "ColourSpace",
    "ContrastNorm",
    "Convolution",
    "Cost",
    "CrossMapNorm",
    "Data",
    "ElementMaximum",
    "ElementSum",
    "FilterLayer",
    "FullyConnected",
    "ImageLayer",
    "Layer",
    "Local",
    "LogisticCost",
    "Matrix",
    "Nailbed",
    "Neuron",
    "Norm",
    "Pool",
    "Resize",
    "ResponseNorm",
    "RgbToLab",
    "RgbToYuv",
    "Softmax",
    "SquareCost",
    "WeightLayer",
    "keys_of",
]
