from gpumodel import IGPUModel
from convnet import ConvNet

op = ConvNet.get_options_parser()
op, load_dic = IGPUModel.parse_options(op)
model = ConvNet(op, load_dic)
model.start()
