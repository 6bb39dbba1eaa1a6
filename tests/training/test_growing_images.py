"""The key `grow`: early steps are those of the same net on smaller images."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cudaconvnet.engine import native
from cudaconvnet.engine.lowering import lower
from cudaconvnet.engine.model import Model, Visit
from cudaconvnet.engine.native import Device
from cudaconvnet.net.rates import Progress
from cudaconvnet.runs import checkpoint
from cudaconvnet.support.errors import ConvnetError
from nets import CLASSIFIER, CPU, assert_same_state, build, cfg_pair, random_data, random_state
from projects import assert_same_run, attempt, bits, run

MINIBATCH = 4
LAYERS = f"""
one conv inputs=data filters=16 filterSize=3 padding=1 stride=2 initW=0.2 neuron=relu
norm batchnorm inputs=one
two conv inputs=norm filters=16 filterSize=3 initW=0.1
all globalpool inputs=two pool=avg
scores fc inputs=all outputs=3 initW=0.2
{CLASSIFIER}"""


def net_with(*keys, layers=LAYERS):
    return build(layers, (3, 12, 12), 1, overrides=[f"data.{key}" for key in keys])


def test_each_step_is_that_of_the_net_at_its_size(backend):
    device = Device(backend.gpu, backend.precision, "", as_gpu=backend.as_gpu)
    growing = net_with("grow=6,8x10", "growAt=0.25,0.5", "cutout=4", "shuffle=1")
    state, data, progress = random_state(growing), random_data(growing, 15), Progress(0, 4, 12)
    whole = Model(growing, state, device, MINIBATCH, tier=backend.tier, threads=1)
    for step in 0, 4:
        whole.submit_train(whole.upload(data), step, progress=progress)
    found, sums = [whole.finish(), whole.finish()], np.zeros((2, 2))

    for size, cutout, epoch, minibatches in (
        ("6", 2, 0, range(3)),
        ("8x10", 3, 0, range(3, 4)),
        ("8x10", 3, 1, range(2)),
        ("12", 4, 1, range(2, 4)),
    ):
        fixed = net_with(f"resize={size}", f"cutout={cutout}", "shuffle=1")
        part = Model(fixed, state, device, MINIBATCH, tier=backend.tier, threads=1)
        part.submit_train(part.upload(data), 4 * epoch + minibatches.start, visit=Visit(0, 0, minibatches))
        sums[epoch] += part.finish().sums["logprob"]
        state = part.state()
    assert_same_state(whole.state(), state)
    assert [costs.cases for costs in found] == [15, 15]
    assert_allclose([costs.sums["logprob"] for costs in found], sums, rtol=1e-12)
    assert whole.test(whole.upload(data)) == part.test(part.upload(data))


def test_a_test_between_early_steps_sees_whole_images_and_changes_nothing(backend):
    device, growing = Device(backend.gpu, backend.precision, "", as_gpu=backend.as_gpu), net_with("grow=6")
    state, data = random_state(growing), random_data(growing, 8)
    tested, untested = (Model(growing, state, device, MINIBATCH, tier=backend.tier, threads=1) for _ in "ab")
    for step in 0, 2:
        for model in tested, untested:
            model.submit_train(model.upload(data), step, progress=Progress(0, 2, 100))
            model.finish()
        plain = Model(net_with(), tested.state(), device, MINIBATCH, tier=backend.tier, threads=1)
        assert tested.test(tested.upload(data)) == plain.test(plain.upload(data))
    assert_same_state(tested.state(), untested.state())


def test_the_sizes_share_the_run_evenly_by_default():
    assert net_with("grow=6,8,10")["data"].growth == (0.25, 0.5, 0.75)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["grow=13"], "from 1 to that of the layer's output, 12x12"),
        (["grow=0"], "from 1 to"),
        (["grow=6,8", "growAt=0.5"], "a share for each size of grow, and has 1 for 2"),
        (["grow=6,8", "growAt=0.5,0.5"], "must rise"),
        (["grow=6", "growAt=1"], "must rise"),
        (["grow=2"], "layer 'data': the net cannot take images of size 2: .*layer 'two'"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ConvnetError, match=message):
        net_with(*keys)


def test_weights_that_depend_on_the_size_are_named():
    with pytest.raises(ConvnetError, match="size 8, as 'scores' would have other weights"):
        net_with("grow=8", layers=LAYERS.replace("fc inputs=all", "fc inputs=two"))


def test_the_engine_refuses_a_variant_on_other_weights():
    graph = lower(net_with()).graph()
    with pytest.raises(ValueError, match="needs the parameters and the costs"):
        graph.add_variant(lower(net_with(layers=LAYERS.replace("outputs=3", "outputs=4"))).graph())
    engine = native.load().Engine(graph, native.load().Settings(minibatch=MINIBATCH))
    with pytest.raises(ValueError, match="no variant 1"):
        engine.prepare([native.load().Goal("train", variant=1)])


def test_without_a_run_the_images_are_whole():
    models = [Model(net, random_state(net), CPU, MINIBATCH) for net in (net_with(), net_with("grow=6"))]
    for model in models:
        model.submit_train(model.upload(random_data(model.net, 8)), 0)
    assert_same_state(*(model.state() for model in models))


def test_a_run_needs_its_length_and_resumes_exactly(project):
    project.layers.write_text(
        cfg_pair(f"data data dataIdx=0\n{LAYERS}".replace("=3 initW=0.2\n", "=10\n"))[0].text
    )
    project.params.write_text(cfg_pair(f"data data dataIdx=0 | grow=12,20\n{LAYERS} ")[1].text)
    flags = ["--set=*.epsW=0.0001", "--test-freq=2"]
    attempt(*[flag for flag in project.flags if "epochs" not in flag]).failed_with("'data' spans the run")
    straight = project.train(*flags, "--max-filesize=1000")
    first = checkpoint.numbered_files(straight.folder)[0][1]
    assert checkpoint.load(first).position.step < straight.saved.position.step / 2
    assert_same_run(run("-f", first).saved, straight.saved)
    assert bits(project.train(*flags, "--clock").saved) == bits(straight.saved)
    assert bits(project.train(*flags, "--set=data.grow=").saved) != bits(straight.saved)
