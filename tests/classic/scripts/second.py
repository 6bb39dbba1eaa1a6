from python_util.gpumodel import *
from python_util.data import *
from python_util.util import *
from convdata import CIFARDataProvider
from convnet import ConvNet


class Inverted(CIFARDataProvider):
    def get_next_batch(self):
        epoch, batch, (data, labels) = CIFARDataProvider.get_next_batch(self)
        return epoch, batch, [n.asfortranarray(-data), labels]


class Net(ConvNet):
    def import_model(self):
        self.libmodel = __import__("cudaconvnet._ConvNet", fromlist=["_ConvNet"])

    def init_model_lib(self):
        self.libmodel.initModel(self.layers, self.device_ids, self.minibatch_size, self.conserve_mem)

    def start_batch(self, batch_data, train=True):
        self.libmodel.startBatch(batch_data[2], self.get_progress(), not train)

    def print_test_status(self):
        costs, cases = self.test_outputs[-1]
        print("seen:", self.inner_size, self.layers["scores"]["inputs"], costs["logprob"][1] / cases)


DataProvider.register_data_provider("inverted", "CIFAR-10 in negative", Inverted)
op, load_dic = IGPUModel.parse_options(Net.get_options_parser())
Net(op, load_dic).start()
