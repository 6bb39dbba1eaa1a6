"""The layer types. Each is declared once; parsing, messages and docs/layers.md derive from that."""

from .base import LAYER_TYPES, ImageLayer, Layer, keys_of
from .batch_norm import BatchNorm
from .channels import Concatenation, CrossMapPool, PassThrough, SplitFullyConnected
from .costs import Cost, LogisticCost, SquareCost
from .data import Data
from .dropouts import InvertedDropout, PlainDropout
from .elementwise import Activation, ElementMaximum, ElementSum, Neuron, Softmax
from .framing import Crop, Mirror, RandomScale
from .imaging import Blur, ColourSpace, Nailbed, Resize, RgbToLab, RgbToYuv
from .target_costs import BinaryCost, CrossEntropyCost, DetectionCost
from .weighted import Convolution, FilterLayer, FullyConnected, Local, Matrix, WeightLayer
from .windows import ContrastNorm, CrossMapNorm, GlobalPool, Norm, Pool, ResponseNorm

__all__ = [
    "LAYER_TYPES",
    "Activation",
    "BatchNorm",
    "BinaryCost",
    "Blur",
    "ColourSpace",
    "Concatenation",
    "ContrastNorm",
    "Convolution",
    "Cost",
    "Crop",
    "CrossEntropyCost",
    "CrossMapNorm",
    "CrossMapPool",
    "Data",
    "DetectionCost",
    "ElementMaximum",
    "ElementSum",
    "FilterLayer",
    "FullyConnected",
    "GlobalPool",
    "ImageLayer",
    "InvertedDropout",
    "Layer",
    "Local",
    "LogisticCost",
    "Matrix",
    "Mirror",
    "Nailbed",
    "Neuron",
    "Norm",
    "PassThrough",
    "PlainDropout",
    "Pool",
    "RandomScale",
    "Resize",
    "ResponseNorm",
    "RgbToLab",
    "RgbToYuv",
    "Softmax",
    "SplitFullyConnected",
    "SquareCost",
    "WeightLayer",
    "keys_of",
]
