"""The original's image providers, as classes to build on. Under their own names the built-in ones serve."""

from typing import Any

import data as _data
from cudaconvnet.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.providers import checks, on_host
from cudaconvnet.providers.base import Matrix
from cudaconvnet.providers.image_batches import corner_views
from data import *
from data import LabeledDummyDataProvider, LabeledMemoryDataProvider, n

__all__ = ["CIFARDataProvider", "CroppedCIFARDataProvider", "DummyConvNetDataProvider"]
__all__ += _data.__all__


class _Images(LabeledMemoryDataProvider):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.num_colors, self.img_size = 3, 32
        self.data_mean = checks.entry(self.batch_meta, "data_mean", f"{self.data_dir}: batches.meta")
        for batch in self.data_dic:
            batch["labels"] = batch["labels"].reshape(1, -1)

    def _shape(self) -> Shape:
        return Shape(self.num_colors, self.img_size, self.img_size)

    def get_data_dims(self, idx: int = 0) -> int:
        return self._shape().size if idx == 0 else 1

    def get_plottable_data(self, data: Matrix) -> Matrix:
        return on_host.pictures(data + self.data_mean, self._shape())


class CIFARDataProvider(_Images):
    _twin_of = "cifar"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for batch in self.data_dic:
            batch["data"] = n.require(batch["data"] - self.data_mean, n.single, "C")

    def get_next_batch(self) -> tuple[int, int, list[Matrix]]:
        epoch, number, batch = super().get_next_batch()
        return epoch, number, [batch["data"], batch["labels"]]


class CroppedCIFARDataProvider(_Images):
    _twin_of = "cifar-cropped"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.border_size = self.dp_params["crop_border"]
        self.inner_size = self.img_size - 2 * self.border_size
        self.multiview, self.num_views = self.dp_params["multiview_test"] and self.test, 10
        self.data_mult = self.num_views if self.multiview else 1
        self.data_mean = on_host.cropped(self.data_mean.reshape(-1, 1), self._spec(), test=True)
        for batch in self.data_dic:
            batch["labels"] = n.tile(batch["labels"], self.data_mult)

    def _shape(self) -> Shape:
        return Shape(self.num_colors, self.inner_size, self.inner_size)

    def _spec(self) -> DataSpec:
        pixels = InputSpec(shape=self._shape(), stored=super()._shape(), random_mirror=True)
        return DataSpec(inputs={0: pixels}, views=corner_views(2 * self.border_size, 2 * self.border_size))

    def get_next_batch(self) -> tuple[int, int, list[Matrix]]:
        epoch, number, batch = super().get_next_batch()
        crops = on_host.cropped(batch["data"], self._spec(), self.test, self.multiview)
        return epoch, number, [n.subtract(crops, self.data_mean, dtype=n.single, order="C"), batch["labels"]]


class DummyConvNetDataProvider(LabeledDummyDataProvider):
    _twin_of = "dummy-cn-n"

    def get_next_batch(self) -> tuple[int, int, list[Matrix]]:
        epoch, number, batch = super().get_next_batch()
        return epoch, number, [n.ascontiguousarray(batch[key].T) for key in ("data", "labels")]
