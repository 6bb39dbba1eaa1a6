# Adds options, a provider, state of its own and early stopping, and records which hooks run.
from convnet import *
from myprovider import GreyProvider


class MyNet(ConvNet):
    def init_model_state(self):
        ConvNet.init_model_state(self)
        if not self.has_var("calls"):
            self.set_var("calls", [])
            self.layers_dic["scores"]["biases"][:] = self.first_bias

    def start_batch(self, batch_data, train=True):
        self.calls.append(("start", batch_data[0], batch_data[1], train))
        ConvNet.start_batch(self, batch_data, train)

    def print_test_status(self):
        print("\nerror", self.test_outputs[-1][0]["logprob"][1], "seed", self.seed, end=" ")
        if len(self.test_outputs) == self.max_tests:
            self.num_epochs = 0

    def conditional_save(self):
        self.calls.append(("save", self.get_num_batches_done()))
        ConvNet.conditional_save(self)

    def cleanup(self):
        print("finished in", os.path.join(self.save_path, self.save_file))
        ConvNet.cleanup(self)

    @classmethod
    def get_options_parser(cls):
        op = ConvNet.get_options_parser()
        op.add_option("max-tests", "max_tests", IntegerOptionParser, "Tests to stop after", default=-1)
        op.add_option(
            "first-bias", "first_bias", FloatOptionParser, "Bias", default=OptionExpression("seed / 2.0")
        )
        op.add_option("seed", "seed", IntegerOptionParser, "Seed of NumPy", default=1)
        DataProvider.register_data_provider("grey", "Grey images", GreyProvider)
        return op


if __name__ == "__main__":
    op = MyNet.get_options_parser()
    op, load_dic = IGPUModel.parse_options(op)
    MyNet(op, load_dic).start()
