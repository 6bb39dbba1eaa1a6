"""Random cfg pairs go the whole way, from their text to a training step, and must agree with the oracle."""

import os

import pytest

from cudaconvnet.engine.model import Model
from cudaconvnet.engine.native import Device
from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.net.inputs import DataSpec, InputSpec, Shape
from cudaconvnet.net.layers import LAYER_TYPES
from cudaconvnet.net.net import Net
from oracle import ops
from oracle.compare import complaints
from oracle.graph import Outcome, Pass
from oracle.random_cfg import CASES, random_net, training_pass

SEEDS = range(int(os.environ.get("CUDACONVNET_RANDOM_NETS", "48")))


def open_model(backend, oracle, minibatch):
    backend.skip_if_slow(oracle)
    inputs = {
        op.source: InputSpec(shape=Shape(*op.shape), element=op.element, mean=op.mean, scale=op.scale)
        for op in (node.op for node in oracle.nodes)
        if isinstance(op, ops.Input)
    }
    files = (CfgFile(f"{__file__}.cfg", text) for text in oracle.files())
    net = Net.from_cfg(*files, DataSpec(inputs=inputs))
    device = Device(backend.gpu, backend.precision, "", as_gpu=backend.as_gpu)
    model = Model(net, oracle.state(), device, minibatch, oracle.job.seed, backend.tier)
    model.loss_scale = 2  # as in Session
    return model, model.upload(oracle.data)


def check_training(backend, oracle):
    model, batch = open_model(backend, oracle, CASES)
    model.submit_train(batch, 0)
    actual = oracle.outcome(model.finish().sums, model.state())
    if found := complaints(oracle, training_pass(), backend.precision, actual):
        pytest.fail("\n".join([*found[:6], *oracle.files(), model.describe()]), pytrace=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_training_step(backend, seed):
    check_training(backend, random_net(seed))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_training_step_with_kinks_anywhere(float32_backend, seed):
    check_training(float32_backend, random_net(seed, real=True))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_every_output_of_a_test_pass(backend, seed):
    oracle = random_net(seed)
    model, batch = open_model(backend, oracle, CASES - 1)
    nodes = {name: node for name, node in oracle.own_node.items() if node not in oracle.costs()}
    outputs = {nodes[name]: values for name, values in model.outputs(batch, list(nodes)).items()}
    job = Pass(mode="test", minibatch=CASES - 1, outputs=tuple(outputs), costs=False)
    if found := complaints(oracle, job, backend.precision, Outcome(outputs=outputs)):
        pytest.fail("\n".join([*found[:6], *oracle.files()]), pytrace=False)


def test_the_nets_cover_every_layer_type_and_feature():
    sections = [keys for seed in range(48) for keys in random_net(seed).sections.values()]
    assert {keys["type"] for keys in sections} == set(LAYER_TYPES)
    assert {"weightSource", "initCFunc", "dropout", "neuron"} <= {key for keys in sections for key in keys}
