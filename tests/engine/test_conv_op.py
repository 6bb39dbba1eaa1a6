"""Convolution, `local` and `fc`. All values are small integers, so any difference is a fault of indexing."""

from dataclasses import dataclass

import pytest

from oracle.builder import Builder


@dataclass(frozen=True)
class Case:
    image: tuple
    filters: int
    size: int | tuple
    pad: int | tuple = 0
    stride: int | tuple = 1
    groups: int = 1
    local: bool = False
    cases: int = 3

    def add_to(self, net, x):
        options = {"groups": self.groups, "local": self.local, "terms": 250}
        return net.conv(x, self.filters, self.size, self.pad, self.stride, **options)


FIRST_LAYERS = {
    "rgb_5x5": Case((3, 12, 12), 32, 5, 2),
    "grey_5x5_unpadded": Case((1, 14, 14), 20, 5),
    "rgb_3x3_odd_image": Case((3, 9, 11), 24, 3, 1),
    "rgb_7x7": Case((3, 13, 13), 33, 7, 3),
    "rgb_7x7_stride_2": Case((3, 16, 16), 16, 7, 3, 2),
    "rgb_11x11_stride_4": Case((3, 28, 28), 16, 11, 0, 4),
    "rgb_1x1": Case((3, 6, 6), 8, 1),
    "two_channels_4x4": Case((2, 9, 9), 5, 4, 1),
    "four_channels": Case((4, 8, 8), 16, 5, 2),
    "rgb_130_cases": Case((3, 6, 6), 8, 3, 1, cases=130),
    "rgb_local": Case((3, 6, 6), 8, 3, 1, local=True),
}

CASES = {
    "rgb_5x5": FIRST_LAYERS["rgb_5x5"],
    "one_weight": Case((1, 3, 3), 1, 1),
    "one_filter": Case((8, 7, 7), 1, 3, 1),
    "one_channel": Case((1, 7, 7), 8, 3, 1),
    "one_tile": Case((16, 8, 8), 16, 3, 1, cases=1),
    "full_tiles": Case((32, 8, 8), 64, 5, 2),
    "64_to_64": Case((64, 4, 4), 64, 3, 1),
    "128_filters": Case((64, 4, 4), 128, 3, 1, cases=2),
    "nothing_aligned": Case((5, 7, 7), 9, 3),
    "20_to_24": Case((20, 9, 9), 24, 5),
    "24_to_20": Case((24, 6, 6), 20, 3, 1),
    "33_to_33": Case((33, 5, 5), 33, 3, 1),
    "8_to_3": Case((8, 12, 12), 3, 5, 2),
    "wide_image": Case((8, 5, 19), 16, 3, 1),
    "tall_image": Case((8, 18, 3), 16, 3, 1),
    "1x1": Case((24, 5, 6), 33, 1),
    "2x2": Case((8, 8, 8), 8, 2),
    "4x4": Case((5, 9, 8), 16, 4, 2),
    "6x6": Case((8, 8, 8), 8, 6, 1),
    "7x7": Case((16, 9, 9), 16, 7, 3),
    "2x5": Case((8, 7, 9), 8, (2, 5), (0, 2)),
    "filter_larger_than_image": Case((8, 3, 3), 8, 7, 3),
    "padding_larger_than_filter": Case((8, 4, 4), 8, 2, 3),
    "stride_2": Case((16, 9, 9), 16, 3, 1, 2),
    "stride_2_overhang": Case((8, 10, 10), 20, 5, 2, 2),
    "stride_3_overhang": Case((5, 11, 12), 8, 4, 0, 3),
    "stride_skips_pixels": Case((8, 11, 11), 8, 2, 0, 3),
    "strides_differ": Case((8, 9, 9), 8, 3, 1, (1, 2)),
    "2_groups": Case((32, 6, 6), 32, 3, 1, groups=2),
    "3_odd_groups": Case((15, 5, 6), 9, 3, 1, groups=3),
    "depthwise": Case((8, 6, 6), 8, 3, 1, groups=8),
    "20_cases": Case((16, 6, 6), 16, 3, 1, cases=20),
    "130_cases": Case((8, 4, 4), 16, 3, 1, cases=130),
    "local": Case((16, 6, 6), 32, 3, 1, local=True),
    "local_64_to_32": Case((64, 4, 4), 32, 3, 1, local=True, cases=20),
    "local_nothing_aligned": Case((5, 4, 7), 9, 3, local=True),
    "local_stride_2_overhang": Case((8, 8, 8), 20, 3, 0, 2, local=True),
    "local_2_groups": Case((16, 4, 4), 16, 3, 1, groups=2, local=True),
    "local_130_cases": Case((8, 3, 3), 16, 3, 1, local=True, cases=130),
    "fc_of_image": Case((64, 4, 4), 10, 4),
    "fc_of_odd_image": Case((5, 3, 7), 33, (3, 7), cases=20),
    "fc_of_vector": Case((33, 1, 1), 20, 1, cases=130),
    "fc_one_output": Case((24, 2, 2), 1, 2, cases=20),
    "fc_64": Case((64, 4, 4), 64, 4, cases=20),
    "fc_large": Case((50, 4, 4), 500, 4),
    "fc_large_odd": Case((1031, 1, 1), 333, 1, cases=20),
    "fc_large_130_cases": Case((64, 4, 4), 320, 4, cases=130),
}


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


@cases(CASES)
def test_alone(backend, case):
    net = Builder(case.cases)
    y = case.add_to(net, net.probe(net.image(case.image)))
    net.exact_classifier(y)
    backend.check(net, exact=True, outputs=(y,))


@cases(CASES)
def test_between_layers(backend, case):
    net = Builder(case.cases)
    x = net.conv(net.image((3, *case.image[1:])), case.image[0], 3, 1, terms=3)
    y = case.add_to(net, net.biased_relu(x))
    net.exact_classifier(net.biased_relu(y))
    backend.check(net, exact=True, mode="train")


@cases(FIRST_LAYERS)
@pytest.mark.parametrize("pooled", [False, True], ids=["unpooled", "pooled"])
def test_first_layer(backend, case, pooled):
    net = Builder(case.cases)
    y = net.bias(case.add_to(net, net.pixels(case.image)))
    net.exact_classifier(net.relu(net.pool(y, "max", 3, 2) if pooled else y))
    backend.check(net, exact=True, mode="train")


@pytest.mark.parametrize("name", ["rgb_5x5", "20_to_24", "local", "fc_of_odd_image", "fc_large"])
def test_real_values(backend, name):
    """Integers would not show an engine that keeps too few bits."""
    case = CASES[name]
    net = Builder(case.cases, real=True)
    y = case.add_to(net, net.probe(net.image(case.image)))
    net.classifier(y)
    backend.check(net, outputs=(y,))
