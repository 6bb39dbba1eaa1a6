"""The pictures of `shownet.py`: cost curves, filters and predictions."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudaconvnet.net.layers import ChannelWeights, FilterLayer, LogisticCost
from cudaconvnet.net.layers.base import is_image
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.runs.history import History
from cudaconvnet.support.errors import ConvnetError, warn

try:
    import matplotlib
    from matplotlib import pyplot
    from matplotlib.figure import Figure
except ImportError as missing:
    raise ConvnetError("pictures need matplotlib: pip install 'cudaconvnet[plots]'") from missing

SHOWN_CASES = 8
_SHOWN_CLASSES = 4
_MOST_FILTERS = 256
_YUV_TO_RGB = np.array([[1, 0, 1.28033], [1, -0.21482, -0.38059], [1, 2.12798, 0]], np.float32)
_RIGHT, _WRONG = "#7fc97f", "#c8c8c8"
_NO_LETTERS = "matplotlib's font lacks letters of some names; choose another with font.family in matplotlibrc"

Floats = NDArray[np.floating[Any]]


def choose_file(name: str) -> Path | None:
    """Before anything is drawn, since pictures for a file must open no window."""
    if not name:
        return None
    if Path(name).suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        raise ConvnetError(f"{name}: expected the ending of a picture, such as .png, .svg or .pdf")
    matplotlib.use("agg")
    return Path(name)


def present(figures: Mapping[str, Figure], file: Path | None) -> None:
    """In windows; or in files, on request and without a display. Several get their names added to `file`."""
    with warnings.catch_warnings(record=True) as noted:
        warnings.simplefilter("always", UserWarning)
        _present(figures, file)
    messages = (str(each.message) for each in noted)
    for message in dict.fromkeys(_NO_LETTERS if text.startswith("Glyph") else text for text in messages):
        warn(message)


def _present(figures: Mapping[str, Figure], file: Path | None) -> None:
    if file is None and all(figure.canvas.required_interactive_framework for figure in figures.values()):
        pyplot.show()
        return
    for name, figure in figures.items():
        plain = re.sub(r"[^\w.-]", "_", name)
        path = file or Path(f"{plain}.png")
        if file and len(figures) > 1:
            path = file.with_stem(f"{file.stem}-{plain}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)
        except OSError as error:
            raise ConvnetError(f"cannot write {path}: {error.strerror}") from error
        pyplot.close(figure)
        print(f"Wrote {path}")


def points(run: Checkpoint, history: History, cost: str, index: int) -> Floats:
    """Rows of epochs done and value, where that is finite."""
    batches = run.options.train_batch_range
    shares = {batch: place / len(batches) for place, batch in enumerate(batches, 1)}
    rows = [
        (record.epoch - 1 + shares.get(record.batch, 1), values[index])
        for record in history
        if len(values := record.costs.get(cost, ())) > index and math.isfinite(values[index])
    ]
    return np.array(rows, np.float64).reshape(-1, 2)


def costs(run: Checkpoint, name: str, index: int, smooth: bool = False) -> Figure:
    """With `smooth`, each test is the mean of the last few that together cover the test range."""
    widths = run.train_history.widths
    if name not in widths:
        known = f"it has {', '.join(widths)}" if widths else "it has not been trained"
        raise ConvnetError(f"the run has no cost {name!r}; {known}")
    if not 0 <= index < widths[name]:
        raise ConvnetError(f"--cost-idx must be from 0 to {widths[name] - 1} for {name!r}, not {index}")
    train, test = (points(run, history, name, index) for history in (run.train_history, run.test_history))
    if smooth and len(test):
        window = np.ones(len(run.options.test_batch_range) or 1)
        sums, counts = (
            np.convolve(values, window)[: len(test)] for values in (test[:, 1], np.ones(len(test)))
        )
        test[:, 1] = sums / counts
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    axes.plot(*train.T, color="black", linewidth=1, marker="o" if len(train) == 1 else "", label="Training")
    if len(test):
        axes.stairs(test[:, 1], [0, *test[:, 0]], baseline=None, color="tab:red", linewidth=1.5, label="Test")
    is_error = index > 0 and name in run.net and isinstance(run.net[name], LogisticCost)
    axes.set(xlabel="Epochs", ylabel="Error rate" if is_error else f"Value {index}" if index else "Cost")
    axes.set_title(name, parse_math=False)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def filters_of(
    run: Checkpoint,
    name: str,
    index: int,
    channels: int,
    random: np.random.Generator,
    plane: int | None = None,
) -> tuple[Floats, int]:
    """As (filters, channels, height, width), and the first one's number.

    A `local` layer starts anywhere, or with a `plane` gives that one filter at each position.
    """
    layer = run.net.weight_layer(name)
    if isinstance(layer, ChannelWeights):
        raise ConvnetError(f"layer {name!r} is a {layer.type} layer, which has no filters")
    if not 0 <= index < len(layer.inputs):
        raise ConvnetError(f"--input-idx must be from 0 to {len(layer.inputs) - 1} for {name!r}, not {index}")
    weights, source = run.state[run.net.weight_keys(name)[index]], layer.sources[index]
    if isinstance(layer, FilterLayer):
        shape: Sequence[int] = layer.filter_channels(index), *layer.sizes[index]
    elif is_image(source) and channels in (0, source.channels):
        shape = source
    else:
        side = math.isqrt(source.size // channels) if channels > 0 else 0
        if channels * side * side != source.size:
            raise ConvnetError(
                f"the fc layer {name!r} needs --channels that make its {source.size} inputs a square image"
            )
        shape = channels, side, side
    every = np.moveaxis(weights.reshape(-1, *shape, weights.shape[1]), -1, 1)
    positions, count = every.shape[:2]
    if plane is not None and positions > 1:
        if not 0 <= plane < count:
            raise ConvnetError(f"--local-plane must be from 0 to {count - 1} for {name!r}, not {plane}")
        return every[:_MOST_FILTERS, plane], 0
    needed = min(positions, -(-_MOST_FILTERS // count))
    start = int(random.integers(positions - needed + 1))
    return every[start : start + needed].reshape(-1, *shape)[:_MOST_FILTERS], start * count


def normalised(weights: Floats) -> Floats:
    """Each filter with a mean of 0 and a deviation of 1."""
    centred = weights - weights.mean(axis=(1, 2, 3), keepdims=True)
    deviations = centred.std(axis=(1, 2, 3), keepdims=True)
    return np.asarray(centred / np.where(deviations > 0, deviations, 1))


def filters(weights: Floats, first: int, name: str, rgb: bool, yuv: bool) -> Figure:
    if yuv:
        if weights.shape[1] != 3:
            raise ConvnetError(
                f"--yuv-to-rgb needs filters of 3 channels, and {name!r} has {weights.shape[1]}"
            )
        weights = np.einsum("rc,fcyx->fryx", _YUV_TO_RGB, weights)
    picture = mosaic(weights, rgb)
    height, width = picture.shape[:2]
    inches = min(10 / width, 8 / height)
    figure = pyplot.figure(
        figsize=(max(5, width * inches + 0.2), height * inches + 0.6), layout="constrained"
    )
    axes = figure.subplots()
    axes.imshow(picture, interpolation="nearest")
    axes.set_axis_off()
    rows, columns = weights.shape[2:]
    axes.set_title(
        f"{name}: {columns}x{rows} filters {first} to {first + len(weights) - 1}", parse_math=False
    )
    figure.set_dpi(max(100, min(400, math.ceil(1.5 / inches))))  # so that no weight is left without a pixel
    return figure


def mosaic(weights: Floats, rgb: bool) -> Floats:
    """All scaled jointly to 0..1. Unless they are colours, a filter's channels make a block of grey tiles."""
    weights = np.nan_to_num(weights, posinf=0, neginf=0)
    shades = np.moveaxis((weights - weights.min()) / (np.ptp(weights) or 1), 1, -1)
    if rgb and shades.shape[-1] == 3:
        return _grid(shades, 1, 2)
    channels = shades.shape[-1]
    blocks = [
        _grid(np.moveaxis(each, -1, 0)[..., None].repeat(3, -1), 1, 3 if channels <= 4 else 1.3)
        for each in shades
    ]
    return _grid(np.array(blocks), 1 if channels == 1 else 3, 2)


def _grid(tiles: Floats, gap: int, proportion: float) -> Floats:
    """Tiles of (count, height, width, 3) on white, about `proportion` times as wide as high."""
    count, height, width, _ = tiles.shape
    wanted = math.sqrt(count * proportion * height / width)
    even = [
        columns for columns in range(1, count + 1) if count % columns == 0 and 0.6 <= columns / wanted <= 1.6
    ]
    columns = min(even, key=lambda columns: abs(columns - wanted), default=min(count, math.ceil(wanted)))
    rows = -(-count // columns)
    padded = np.pad(tiles, [(0, rows * columns - count), (0, gap), (0, gap), (0, 0)], constant_values=1)
    grid = padded.reshape(rows, columns, height + gap, width + gap, 3).swapaxes(1, 2)
    return grid.reshape(rows * (height + gap), -1, 3)[:-gap, :-gap]


def predictions(
    pictures: Floats, probabilities: Floats, labels: Sequence[int], names: Sequence[str]
) -> Figure:
    """Each picture under its true class, and above the likeliest ones."""
    figure = pyplot.figure(figsize=(10, 7.5), layout="constrained")
    cells = figure.subplots(4, SHOWN_CASES // 2, height_ratios=[2.4, 1] * 2).reshape(2, 2, -1)
    for axes in cells.flat:
        axes.set_axis_off()
    for place, (picture, chances, label) in enumerate(zip(pictures, probabilities, labels, strict=True)):
        row, column = divmod(place, SHOWN_CASES // 2)
        above, below = cells[row, :, column]
        above.imshow(np.clip(picture, 0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        above.set_title(names[label], parse_math=False)
        best = np.argsort(-chances, kind="stable")[:_SHOWN_CLASSES]
        below.barh(
            range(len(best)), chances[best], color=[_RIGHT if each == label else _WRONG for each in best]
        )
        for rank, each in enumerate(best):
            below.text(0.02, rank, names[each], va="center", parse_math=False, clip_on=True)
            below.text(0.98, rank, f"{chances[each]:.0%}", va="center", ha="right")
        below.set(xlim=(0, 1), ylim=(_SHOWN_CLASSES - 0.5, -0.5))
    return figure
