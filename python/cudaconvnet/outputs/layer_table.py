"""A net as a table of its layers, for `convnet check` and for printing a `Network`."""

from collections.abc import Sequence

from cudaconvnet.net.net import Net
from cudaconvnet.support.tables import format_table

_FLOAT_BYTES = 4
_HEADINGS = ("Layer", "Type", "Output", "Parameters", "FLOPs/case", "Memory")


def layer_table(net: Net, minibatch: int) -> str:
    rows: list[Sequence[str]] = [_HEADINGS]
    figures = []
    for layer in net.layers:
        parameters = layer.parameter_count()
        outputs = layer.shape.size * minibatch * (2 if layer.inputs else 1)  # and their gradients
        figures.append((parameters, layer.flops(), _FLOAT_BYTES * (3 * parameters + outputs)))
        rows.append((layer.name, layer.type, layer.shape_text(), *_cells(*figures[-1])))
    rows.append(("Total", "", "", *_cells(*map(sum, zip(*figures, strict=True)))))
    return format_table([(*row, "") for row in rows], texts=3)


def _cells(parameters: int, flops: int, memory: int) -> tuple[str, str, str]:
    return (
        f"{parameters:,}" if parameters else "",
        f"{flops:,}" if flops else "",
        f"{memory / 2**20:,.1f} MiB",
    )
