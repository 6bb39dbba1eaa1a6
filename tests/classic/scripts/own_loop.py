# A model built on the base class and the extension module alone, with a loop of its own.
from util import *
from options import *
from gpumodel import *
from convdata import *
import layer as lay


class Plain(IGPUModel):
    def __init__(self, op, load_dic):
        IGPUModel.__init__(self, "Plain", op, load_dic, [("minibatch_size", "m")], dp_params={})

    def import_model(self):
        self.libmodel = __import__("pyconvnet" if is_windows_machine() else "_ConvNet")

    def init_model_state(self):
        state = self.model_state
        state["layers"] = lay.LayerParser.parse_layers(
            self.layer_def, self.layer_params, self, state.get("layers", [])
        )

    def init_model_lib(self):
        self.libmodel.initModel(self.layers, self.minibatch_size, self.device_ids[0])

    def train(self):
        data = self.get_next_batch()
        while data[0] <= self.num_epochs:
            self.epoch, self.batchnum = data[0], data[1]
            self.libmodel.startBatch(data[2])
            data = self.get_next_batch()
            self.train_outputs += [self.libmodel.finishBatch()]
            self.print_train_results()
        self.sync_with_host()
        self.test_outputs += [self.get_test_error()]
        self.print_test_results()
        self.conditional_save()


op = Plain.get_options_parser()
op.add_option("mini", "minibatch_size", IntegerOptionParser, "Minibatch size", default=128)
op.add_option("layer-def", "layer_def", StringOptionParser, "Layer definition file", set_once=True)
op.add_option("layer-params", "layer_params", StringOptionParser, "Layer parameter file")
DataProvider.register_data_provider("cifar", "CIFAR", CIFARDataProvider)
Plain(*IGPUModel.parse_options(op)).start()
