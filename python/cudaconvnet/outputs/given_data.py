"""Turns whatever the methods of `Network` are given into arrays: loaders, folders, tables and pictures."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cudaconvnet.data import images, loaders
from cudaconvnet.data.arrays import as_array
from cudaconvnet.data.datasets import known_classes, listing
from cudaconvnet.data.datasets.examples import Example, class_names
from cudaconvnet.data.loaders import Chunk
from cudaconvnet.data.providers import Matrix
from cudaconvnet.net.inputs import InputSpec
from cudaconvnet.outputs import inference, metrics, predictions
from cudaconvnet.outputs.scoring import LabelledPictures
from cudaconvnet.runs.checkpoint import Checkpoint
from cudaconvnet.support.errors import ConvnetError


class Given(NamedTuple):
    chunks: Callable[[], Iterable[Chunk]]  # each call reads the data anew
    in_memory: bool = False  # then it is one chunk, of the caller's own arrays
    renews: bool = False  # whether another reading may give other cases

    def whole(self) -> Chunk:
        return next(iter(self.chunks())) if self.in_memory else loaders.spooled(self.chunks())


class Training(NamedTuple):
    run: Checkpoint  # with the data's class names, if it had none
    train: Given
    test: Given | None


class Reader:
    """Of the data that these `layers` depend on. With `any_range`, the net has yet to see pixels."""

    def __init__(self, run: Checkpoint, layers: Sequence[str], any_range: bool = False) -> None:
        self._run, self._layers, self._any_range = run, layers, any_range

    def given(self, arguments: Sequence[Any]) -> Given:
        run = self._run
        if source := _labelled_source(run, arguments, self._layers):
            return self.labelled(known_classes.read(listing.Sources(source=source), _names(run)).examples)
        if len(arguments) and images.are_pictures(arguments[0]):
            return Given(partial(self._with_pictures, _listed(arguments[0]), arguments[1:]))
        if len(arguments) == 1 and loaders.is_loader(arguments[0], run.net):
            loader = loaders.Loader(arguments[0], run.net, self._layers, self._cases)
            return Given(lambda: loader, renews=loader.renews)
        return Given(lambda: [list(arguments)], in_memory=True)

    def labelled(self, examples: Sequence[Example]) -> Given:
        """As in make-data, a picture that cannot be read gets a warning, and is left out."""
        pictures = LabelledPictures(self._spec, examples, _names(self._run))
        gap, threads = [None] * (metrics.label_index(self._run.net) - 1), self._run.options.threads
        return Given(lambda: ([*cases.inputs, *gap, cases.labels] for cases in pictures.batches(threads)))

    @cached_property
    def _spec(self) -> InputSpec:
        return predictions.picture_input(self._run, self._any_range)

    def _cases(self, pictures: Sequence[images.Picture]) -> Matrix:
        sources = list(map(images.source_of, pictures))
        cases = list(predictions.prepared(self._spec, sources, self._run.options.threads, False))
        for case in cases:
            if isinstance(case, ConvnetError):
                raise case
        return np.array(cases)

    def _with_pictures(self, pictures: Sequence[images.Picture], arguments: Sequence[Any]) -> Iterator[Chunk]:
        others = [np.atleast_1d(as_array(each, f"array {index}")) for index, each in enumerate(arguments, 1)]
        if len(set(counts := [len(pictures), *map(len, others)])) > 1:
            raise ConvnetError(f"expected one positive number of cases in every array, found {counts}")
        step = predictions.chunk_cases(self._spec)
        for cases in (slice(first, first + step) for first in range(0, len(pictures), step)):
            yield [self._cases(pictures[cases]), *(array[cases] for array in others)]


def for_training(run: Checkpoint, arguments: Sequence[Any], test: Any) -> Training:
    """A source's own test part is used unless there is a `test`."""
    layers, is_new = [layer.name for layer in run.net.layers], not (run.position.step or run.origin)
    if source := _labelled_source(run, arguments, layers):
        other = Path(test) if isinstance(test, str | os.PathLike) else None
        found = listing.read(listing.Sources(source=source, test=other))
        run = _named(run, class_names(found.examples), source)
        known_classes.respell(found, _names(run), source)
        reader = Reader(run, layers, is_new)
        train = reader.labelled(found.examples)
        if other or test is None:
            return Training(run, train, reader.labelled(found.tests) if found.tests else None)
    else:
        run = _named(run, loaders.class_names(arguments[0]) if len(arguments) == 1 else [])
        reader = Reader(run, layers, is_new)
        train = reader.given(arguments)
    return Training(run, train, None if test is None else reader.given(_arguments(run, test)))


def _arguments(run: Checkpoint, test: Any) -> Sequence[Any]:
    """(images, labels) is two arrays, and [(images, labels), ...] is one list of batches."""
    if not (isinstance(test, list | tuple) and test) or images.are_pictures(test):
        return [test]
    last = test[-1]
    is_batch = loaders.is_record(last, run.net) and (
        hasattr(last[0], "shape") or images.are_pictures(last[0])
    )
    return [test] if is_batch else test


def _labelled_source(run: Checkpoint, arguments: Sequence[Any], layers: Sequence[str]) -> Path | None:
    """A lone folder or table, where labels are needed."""
    needs_labels = any(layer.index for layer in run.net.data_layers_of(layers))
    if needs_labels and len(arguments) == 1 and isinstance(arguments[0], str | os.PathLike):
        return None if images.is_image(arguments[0]) else Path(arguments[0])
    return None


def _names(run: Checkpoint) -> Sequence[str]:
    metrics.label_index(run.net)
    return inference.class_names(run)


def _named(run: Checkpoint, names: Sequence[str], source: Path | None = None) -> Checkpoint:
    """A net that has learnt no classes yet takes the data's. One that has keeps their numbers as names."""
    if run.data.label_names or run.position.step or not (names and run.net.classifiers):
        return run
    numbers = inference.class_names(run)
    if source and set(names) <= set(numbers):
        return run
    if len(names) == len(numbers):
        data = replace(run.data, label_names=tuple(names), classes=len(names))
        return replace(run, net=run.net.with_data(data))
    if source:
        raise ConvnetError(
            f"{source} has {len(names):,} classes, and the net has {len(numbers):,}; build it for as many, "
            f"as from_cfg(..., classes={len(names)}) does where the cfg has outputs=classes"
        )
    return run


def _listed(pictures: Any) -> Sequence[images.Picture]:
    if isinstance(pictures, list | tuple):
        return pictures
    if not (isinstance(pictures, str | os.PathLike) and os.path.isdir(pictures)):
        return [pictures]
    if found := list(filter(images.is_image, images.find_files(Path(pictures)))):
        return found
    raise ConvnetError(f"there are no pictures in {pictures}")
