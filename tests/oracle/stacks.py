"""Whole nets, each written as a line of words, in the shapes that users train."""

from oracle import ops
from oracle.builder import Builder


def stack(description, cases, *, real=False, head="exact_classifier", terms=3):
    """Builds a net from "CxHxW" or "CxHxW+border", followed by layers, and then adds the Builder's `head`.

    A layer is `conv:filters:size[:padding[:stride]]`, `local:filters:size`, `fc:outputs`, `max:size:stride`,
    `average:size:stride`, `pixels:size` or `channels:size` for a norm, `dropout`, or a neuron's name.
    """
    image, *words = description.split()
    shape, _, border = image.partition("+")
    net = Builder(cases, real=real)
    augment = {"border": int(border), "random_crop": True, "random_mirror": True} if border else {}
    x = net.pixels(tuple(map(int, shape.split("x"))), **augment)
    unbiased = False
    for word in words:
        kind, *numbers = (int(part) if part.isdigit() else part for part in word.split(":"))
        if unbiased and kind != "relu":
            x = net.bias(x)
        if kind in ("conv", "local"):
            filters, size, *more = numbers
            x = net.conv(x, filters, size, *(more or [size // 2]), local=kind == "local", terms=terms)
        elif kind == "fc":
            x = net.fc(x, *numbers, terms=terms)
        elif kind in ("max", "average"):
            x = net.pool(x, kind, *numbers)
        elif kind in ("pixels", "channels"):
            x = net.add(ops.Norm(kind, *numbers, 0.02, 0.75), x)
        elif kind == "dropout":
            x = net.dropout(x, 0.5)
        elif kind == "relu" and unbiased:
            x = net.biased_relu(x)
        else:
            x = net.neuron(x, kind, 1.5, 0.25)
        unbiased = kind in ("conv", "local", "fc")
    getattr(net, head)(net.bias(x) if unbiased else x)
    return net
