"""What surrounds the ops: inputs, minibatches, branching graphs, the update rule and repeatability."""

import multiprocessing
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oracle import ops
from oracle.backends import Backend
from oracle.builder import Builder
from oracle.graph import Graph, Pass

AUGMENTED = {"border": 2, "random_crop": True, "random_mirror": True, "follows_view": True}


def small_net(cases, *, real=False, dropout=0.0, **pixels):
    """Real values meet no kinks in it, across which rounding could move them."""
    net = Builder(cases, real=real)
    x = net.bias(net.conv(net.pixels((3, 8, 8), **pixels), 16, 3, 1, terms=8))
    x = net.neuron(x, "tanh", 1, 0.5) if real else net.relu(x)
    x = net.pool(x, "average", 2, 2)
    if dropout:
        x = net.dropout(x, dropout)
    x = net.bias(net.conv(x, 8, 3, 1, terms=6))
    (net.classifier if real else net.exact_classifier)(x)
    return net


@pytest.mark.parametrize("element", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("options", "job"),
    [
        pytest.param({}, {}, id="central"),
        pytest.param({"random_crop": True}, {}, id="crop"),
        pytest.param({"random_mirror": True}, {}, id="mirror"),
        pytest.param({"random_crop": True, "random_mirror": True}, {"shuffle": True}, id="all_and_shuffle"),
        pytest.param({"random_crop": True, "random_mirror": True}, {"mode": "test"}, id="test_is_central"),
        pytest.param({"follows_view": True}, {"mode": "test", "view": (3, 0, True)}, id="view"),
        pytest.param({}, {"mode": "test", "view": (3, 0, True)}, id="view_of_another_input"),
    ],
)
def test_input(backend, element, options, job):
    net = Builder(11)
    labels = net.labels(np.arange(11))
    stored = net.rng.integers(0, 256, (11, 3, 8, 11)).astype(element)
    x = net.input(
        stored, (3, 5, 6), mean=net.rng.integers(0, 256, 90).astype(np.float32), scale=0.25, **options
    )
    net.square_cost(net.probe(x))
    backend.check(net, exact=True, minibatch=4, outputs=(labels, x), first_step=1000, **job)


@pytest.mark.parametrize(("cases", "minibatch"), [(1, 1), (3, 1), (3, 20), (23, 20), (40, 20), (133, 130)])
def test_short_last_minibatch(backend, cases, minibatch):
    """Cases of the minibatch before are still in the buffers, and must not count."""
    backend.check(small_net(cases), exact=True, minibatch=minibatch)


@pytest.mark.parametrize("local", [False, True], ids=["large_fc", "local"])
def test_short_last_minibatch_of_products_across_cases(backend, local):
    net = Builder(23)
    x = net.probe(net.image((32, 5, 5)))
    net.exact_classifier(
        net.biased_relu(net.conv(x, 16, 3, local=True) if local else net.fc(x, 400, terms=100))
    )
    backend.check(net, exact=True, minibatch=20)


def test_random_choices_reach_the_first_layer(backend):
    net = small_net(11, dropout=0.5, **AUGMENTED)
    backend.check(net, exact=True, minibatch=4, shuffle=True, seed=99, first_step=12)


def test_views_and_test_time_dropout(backend):
    session = backend.open(small_net(5, dropout=0.5, **AUGMENTED), 3)
    logits = len(session.graph.nodes) - 4
    for view in (None, (0, 0, False), (4, 1, True)):
        backend.verify(session, Pass(mode="test", minibatch=3, outputs=(logits,), view=view), exact=True)


def test_features_need_no_labels(backend):
    net = small_net(5)
    session = backend.open(net, 3)
    session.batch = session.engine.upload([net.data[0], None])
    backend.verify(session, Pass(mode="test", minibatch=3, costs=False, outputs=(4, 1)), exact=True)


def test_batches_of_any_size_and_memory_order(backend):
    net = small_net(7)
    session = backend.open(net, 4)
    for cases in (7, 2, 5):
        session.graph = Graph(
            net.nodes, net.params, [np.asfortranarray(matrix[:cases]) for matrix in net.data]
        )
        session.batch = session.engine.upload(session.graph.data)
        backend.verify(session, Pass(minibatch=4), exact=True)


def conv_block(net, x, filters=16, **options):
    return net.biased_relu(net.conv(x, filters, 3, 1, terms=5, **options))


def two_consumers(net, x):
    trunk = conv_block(net, x)
    net.exact_classifier(net.sum(conv_block(net, trunk), net.conv(trunk, 16, 1, terms=3)))


def residual(net, x):
    trunk = conv_block(net, x)
    net.exact_classifier(net.relu(net.sum(trunk, net.conv(conv_block(net, trunk), 16, 3, 1, terms=4))))


def consumers_inside_a_layer(net, x):
    product = net.conv(x, 16, 3, 1, terms=5)
    biased = net.bias(product)
    net.exact_classifier(net.sum(net.relu(biased), biased, product, coefficients=[1.0, 2.0, -1.0]))


def two_inputs(net, x):
    both = net.sum(net.conv(x, 8, 3, 1, terms=5), net.conv(net.image((5, 12, 12)), 8, 2, 0, 2))
    net.exact_classifier(net.biased_relu(both))


def two_costs(net, x):
    trunk = conv_block(net, x)
    net.exact_classifier(net.pool(trunk, "max", 2, 2), coefficient=2.0)
    net.square_cost(net.conv(trunk, 3, 1, terms=2), 2.0**-6)


def cost_that_is_only_reported(net, x):
    trunk = conv_block(net, x)
    net.exact_classifier(conv_block(net, trunk), coefficient=0.0)
    net.exact_classifier(trunk, classes=3)


def shared_weights(net, x):
    trunk = conv_block(net, x)
    first = net.conv(trunk, 16, 3, 1, terms=4)
    second = net.conv(net.biased_relu(first), 16, 3, 1, shared=first, gradient_scale=0.5)
    net.exact_classifier(second)


def shared_first_layer(net, x):
    first = net.conv(x, 16, 3, 1)
    net.exact_classifier(net.sum(first, net.conv(net.image((3, 6, 6)), 16, 3, 1, shared=first)))


def shared_fc_and_local(net, x):
    local = net.conv(x, 3, 3, 1, local=True, terms=3)
    fc = net.fc(net.conv(local, 3, 3, 1, local=True, shared=local), 20, terms=4)
    net.exact_classifier(net.sum(fc, net.fc(local, 20, shared=fc, gradient_scale=2.0)))


def frozen_middle(net, x):
    frozen = net.bias(net.conv(conv_block(net, x), 16, 3, 1, terms=5, trainable=False), trainable=False)
    net.exact_classifier(net.relu(frozen))


def frozen_bottom(net, x):
    frozen = net.bias(net.conv(x, 16, 3, 1, terms=5, trainable=False), trainable=False)
    net.exact_classifier(conv_block(net, net.relu(frozen)))


def only_biases_learn(net, x):
    net.exact_classifier(conv_block(net, conv_block(net, x, trainable=False), trainable=False))


def unshared_biases(net, x):
    net.exact_classifier(net.relu(net.bias(net.conv(conv_block(net, x), 20, 3, terms=9), per_element=True)))


def maxout(net, x):
    net.exact_classifier(net.add(ops.Maximum(), net.conv(x, 8, 3), net.conv(x, 8, 3)))


def image_from_fc(net, x):
    net.exact_classifier(conv_block(net, net.add(ops.Reshape((4, 3, 3)), net.fc(x, 36, terms=9))))


@pytest.mark.parametrize(
    "build",
    [
        two_consumers,
        residual,
        consumers_inside_a_layer,
        two_inputs,
        two_costs,
        cost_that_is_only_reported,
        shared_weights,
        shared_first_layer,
        shared_fc_and_local,
        frozen_middle,
        frozen_bottom,
        only_biases_learn,
        unshared_biases,
        maxout,
        image_from_fc,
    ],
)
def test_graph(backend, build):
    net = Builder(3)
    build(net, net.pixels((3, 6, 6)))
    for param in net.params:
        param.momentum, param.decay, param.increments = 0.5, 2.0**-6, 2.0**-8
    backend.check(net, exact=True, mode="train")


def with_varied_rules(net):
    """Rates so high that weights which a step failed to pass on would show in the next."""
    rules = [
        (0.02, 0.9, 0.5),
        (0.1, 0.5, 0.0),
        (0.05, 0.0, -1.0),
        (0.0, 0.9, 0.5),
        (0.02, 0.8, 2.0),
        (-1, 0.9, 0),
    ]
    for param, rule in zip(net.params, rules, strict=True):
        param.rate, param.momentum, param.decay = rule
        param.increments = 0.01
    return net


def test_update_rule_over_several_steps(backend):
    backend.check(with_varied_rules(small_net(14, real=True)), mode="train", minibatch=4)


def test_products_across_cases_over_several_steps(backend):
    net = Builder(7, real=True)
    x = net.neuron(net.conv(net.image((8, 5, 5)), 32, 3, 1, local=True, rate=0.5), "logistic")
    net.classifier(net.neuron(net.fc(x, 400, rate=0.005, momentum=0.9, decay=20.0), "tanh", 1, 1))
    net.params[-2].rate = 0.005
    backend.check(net, mode="train", minibatch=3)


def test_each_goal_sees_the_weights_that_another_left(backend):
    net = with_varied_rules(small_net(4, real=True))
    session = backend.open(net, 4)
    train, test = (
        Pass(mode="train", minibatch=4),
        Pass(mode="test", minibatch=4, outputs=(len(net.nodes) - 2,)),
    )
    for _ in range(2):
        backend.verify(session, test)
        trained = backend.verify(session, train)
        for i, param in enumerate(net.params):
            param.weights, param.increments = trained.weights[i], trained.increments[i]
    net.params[0].weights = -net.params[0].weights
    session.engine.write(0, "weights", net.params[0].weights)
    backend.verify(session, test)


def test_queued_passes_keep_their_own_rules_and_match_single_steps(backend):
    net = with_varied_rules(small_net(8, real=True, dropout=0.5, **AUGMENTED))
    session, job = backend.open(net, 4), Pass(mode="train", minibatch=4)
    halves = [session.engine.upload([matrix[first : first + 4] for matrix in net.data]) for first in (0, 4)]
    for epoch, rate in enumerate((0.01, 0.03)):
        session.engine.set_rule(0, rate=rate, momentum=0.9, decay=0)
        session.submit(replace(job, first_step=2 * epoch))
    queued = [session.finish(job) for _ in range(2)][-1]

    session.reset()
    for step, rate in enumerate((0.01, 0.01, 0.03, 0.03)):
        session.engine.set_rule(0, rate=rate, momentum=0.9, decay=0)
        stepped = session.run(replace(job, first_step=step), halves[step % 2])
    for i, param in enumerate(net.params):
        assert_array_equal(queued.weights[i], stepped.weights[i], err_msg=param.name)


def test_runs_repeat_exactly(backend):
    net = with_varied_rules(small_net(45, real=True, dropout=0.5, **AUGMENTED))
    job = Pass(mode="train", minibatch=20, shuffle=True)
    first = backend.open(net, 20).run(job)
    session = backend.open(net, 20)
    other_seed = session.run(replace(job, seed=8))
    session.reset()
    second = session.run(job)
    assert first.costs == second.costs != other_seed.costs
    for i, param in enumerate(net.params):
        assert_array_equal(first.weights[i], second.weights[i], err_msg=param.name)
        assert_array_equal(first.increments[i], second.increments[i], err_msg=param.name)


def test_debug_mode_and_profiling_change_nothing(backend):
    net = with_varied_rules(small_net(6, real=True))
    session, job = backend.open(net, 4, debug=True), Pass(mode="train", minibatch=4)
    kernels = session.engine.profile(session.batch, session.goal(job))
    assert {"conv1", "conv5"} <= {layer for kernel in kernels for layer in kernel.layers}
    backend.verify(session, job)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_is_refused_the_engine_instead_of_hanging():
    job = Pass(mode="train", minibatch=4)
    cpu = Backend(-1, "plain", "fp32")
    session = cpu.open(small_net(4, real=True), 4, threads=2)

    def child():
        with pytest.raises(ValueError, match="across a fork"):
            session.run(job)
        del session.engine
        cpu.check(session.graph)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    cpu.verify(session, job)
