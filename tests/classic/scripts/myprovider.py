# Grey 16x16 versions of the images. It reuses two buffers, as the original allows.
from data import *


class GreyProvider(LabeledMemoryDataProvider):
    def __init__(self, data_dir, batch_range, init_epoch=1, init_batchnum=None, dp_params=None, test=False):
        LabeledMemoryDataProvider.__init__(
            self, data_dir, batch_range, init_epoch, init_batchnum, dp_params, test
        )
        self.minibatch = dp_params["convnet"].minibatch_size
        for d in self.data_dic:
            grey = d["data"].reshape(3, 32, 32, -1)[:, ::2, ::2].mean(axis=0)
            d["data"] = grey.reshape(256, -1) - 128
            d["labels"] = n.require(d["labels"].reshape((1, -1)), dtype=n.single, requirements="C")
        self.buffers = [n.zeros(self.data_dic[0]["data"].shape, dtype=n.single) for _ in range(2)]

    def get_next_batch(self):
        epoch, batchnum, d = LabeledMemoryDataProvider.get_next_batch(self)
        self.buffers.reverse()
        self.buffers[0][:] = d["data"]
        return epoch, batchnum, [self.buffers[0], d["labels"]]

    def get_data_dims(self, idx=0):
        return 256 if idx == 0 else 1

    def get_plottable_data(self, data):
        return (data.T.reshape(-1, 16, 16) + 128) / 255.0
