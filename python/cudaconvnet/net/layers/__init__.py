"""The layer types. Each is declared once; parsing, messages and docs/reference/layers.md derive from that.

A new type needs a line here only if other modules name its class.
"""
# ruff: noqa: F401
# mypy: implicit-reexport

from cudaconvnet.net.layers.base import LAYER_TYPES, ImageLayer, Layer, keys_of
from cudaconvnet.net.layers.batch_norm import BatchNorm
from cudaconvnet.net.layers.channels import (
    ChannelShuffle,
    ChannelSlice,
    Concatenation,
    CrossMapPool,
    PassThrough,
    SplitFullyConnected,
)
from cudaconvnet.net.layers.costs import Cost, LogisticCost, SquareCost
from cudaconvnet.net.layers.data import Data
from cudaconvnet.net.layers.dropouts import DropPath, InvertedDropout, PlainDropout
from cudaconvnet.net.layers.elementwise import (
    Activation,
    ElementMaximum,
    ElementProduct,
    ElementSum,
    Neuron,
    Softmax,
)
from cudaconvnet.net.layers.framing import Crop, Mirror, RandomScale
from cudaconvnet.net.layers.imaging import Blur, ColourSpace, Nailbed, Resize, RgbToLab, RgbToYuv
from cudaconvnet.net.layers.per_channel import ChannelWeights, GroupNorm, LayerNorm, Scale
from cudaconvnet.net.layers.target_costs import BinaryCost, CrossEntropyCost, DetectionCost
from cudaconvnet.net.layers.weighted import (
    Convolution,
    FilterLayer,
    FullyConnected,
    Local,
    Matrix,
    WeightLayer,
)
from cudaconvnet.net.layers.windows import (
    AdaptivePool,
    ContrastNorm,
    CrossMapNorm,
    GlobalPool,
    Norm,
    Pool,
    ResponseNorm,
)
