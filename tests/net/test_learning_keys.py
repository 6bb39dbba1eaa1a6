"""From cfg text to the update: the keys' syntax, the schedules, and that each key reaches the engine."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from cudaconvnet.engine.model import Model, Visit
from cudaconvnet.engine.native import Device
from cudaconvnet.net import rates
from cudaconvnet.net.layers.learning import RATE, StepSchedule
from cudaconvnet.net.layers.optimisers import Interval
from cudaconvnet.net.net import Net
from cudaconvnet.net.rates import Progress
from cudaconvnet.net.states import completed, part_key
from cudaconvnet.support.errors import ConvnetError
from nets import CLASSIFIER, CPU, assert_same_state, build, random_data, random_state
from oracle import learning
from oracle.learning import Rule

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)
MINIBATCH = 4
FILTERS = "filters=4 filterSize=3 initW=0.2"
USUAL = Rule(rate=0.1, momentum=0.0, decay=0.0)


def net_with(keys, layer=f"conv {FILTERS}", **options):
    text = f"one {layer} inputs=data | {keys}\nscores fc inputs=one outputs=3 initW=0.2\n{CLASSIFIER}"
    return build(text, (2, 4, 4), 1, **options)


def check_steps(net, rules, factors=(1, 1, 1, 1), rescaling=(), progress=rates.UNKNOWN_PROGRESS):
    """One pass over 14 cases against the oracle's four steps, for the arrays that `rules` names."""
    state, data = completed(random_state(net), net.rules), random_data(net, 14)
    whole, stepped = (Model(net, state, CPU, MINIBATCH, threads=1) for _ in range(2))
    for step, factor in enumerate(factors):
        batch = stepped.upload({i: matrix[step * MINIBATCH :][:MINIBATCH] for i, matrix in data.items()})
        before, gradients = stepped.state(), stepped.gradients(batch, step)[1]
        stepped.submit_train(batch, step, progress=progress)
        for key, rule in rules.items():
            own = {part: before[part_key(key, part)] for part in rule.parts()}
            now = replace(rule, rate=rule.rate * factor)
            expected = learning.learn(own, gradients[key], batch.cases, step, now, rescales=step in rescaling)
            for part, values in expected.items():
                assert_allclose(stepped.state()[part_key(key, part)], values, atol=2e-6, err_msg=part)
    batch = whole.upload(data)
    for minibatches in range(1), range(1, 4):
        whole.submit_train(batch, minibatches.start, visit=Visit(minibatches=minibatches), progress=progress)
    assert_same_state(whole.state(), stepped.state())


def test_weights_and_biases_have_their_own_optimisers():
    net = net_with(
        "optW=AdamW[beta2=0.9;EPS=1e-2] momW=0.5 wc=0.3 optB=nesterov momB=0.7 wcB=0.2 average=0.6"
    )
    weights = Rule(optimiser="adamw", rate=0.1, momentum=0.5, decay=0.3, beta2=0.9, epsilon=0.01, average=0.6)
    biases = Rule(optimiser="nesterov", rate=0.1, momentum=0.7, decay=0.2, average=0.6)
    check_steps(net, {"one/weights/0": weights, "one/biases": biases, "scores/weights/0": USUAL})


def test_muon_with_a_schedule():
    net = net_with("optW=muon[steps=2;a=3;b=-4;c=2;rescale=2] momW=0.6 wc=0.1 schedW=linear")
    rule = Rule(optimiser="muon", rate=0.1, momentum=0.6, decay=0.1, rounds=2, polynomial=(3, -4, 2))
    check_steps(net, {"one/weights/0": rule}, (1, 0.8, 0.6, 0.4), (1, 3), Progress(0, 4, 5))


def test_the_biases_schedule_may_end_early():
    net = net_with("schedB=linear[epochs=0.5]")
    check_steps(net, {"one/biases": USUAL}, (1, 0.5, 0, 0), progress=Progress(0, 4, 40))


def test_the_backward_pass_stops_above_a_bias_whose_schedule_has_ended():
    net = net_with("epsW=0 schedB=constant[epochs=1] average=0.5")
    state, data, progress = random_state(net), random_data(net, 8), Progress(0, 2, 6)
    almost = net.with_overrides(["one.schedB=constant[epochs=1;final=1e-50]"])  # 0 only as a float32
    models = [Model(each, state, CPU, MINIBATCH, threads=1) for each in (net, almost)]
    for model in models:
        for step in 0, 2, 4:
            model.submit_train(model.upload(data), step, progress=progress)
    assert_same_state(*(model.state() for model in models))
    first, last = map(models[0]._engine.describe, (phase.goal() for phase in models[0]._phases.likely()))
    assert "one: bias_gradient" in first and "one: bias_gradient" not in last
    assert len(models[1]._phases.likely()) == 1
    assert models[0]._phases.earliest() == models[0]._phases.likely()


@pytest.mark.parametrize(
    ("layer", "keys", "changes"),
    [
        (f"conv {FILTERS}", "updatePeriod=2", {"period": 2}),
        (f"conv {FILTERS}", "wcNormMin=0.04 wcNormMax=0.045", {"spread": (0.04, 0.045)}),
        (f"conv {FILTERS}", "wball=2", {"ball": 2.0}),
        (f"local {FILTERS}", "wball=0.8", {"ball": 0.8, "capped_positions": 4}),
        ("fc outputs=5", "wball=0.5", {"ball": 0.5}),
        ("sfc outputs=5 parts=2", "wball=0.5", {"ball": 0.5}),
        ("fc outputs=5", "epsW=exp[base=0.4;tgtFactor=16]", {}),
    ],
)
def test_dialect_2(layer, keys, changes):
    weights = replace(USUAL, cases=MINIBATCH, **changes)
    biases = replace(USUAL, cases=MINIBATCH, period=weights.period)
    net = net_with(keys, layer, dialect=2)
    check_steps(net, {"one/weights/0": weights, "one/biases": biases}, progress=Progress(0.5))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", [0.001] * 4),
        ("CONST[Base=2]", [2] * 4),
        ("linear[base=8;tgtFactor=4]", [8, 6.5, 5, 2]),
        ("exp[base=16;tgtFactor=16]", [16, 8, 4, 1]),
        ("dexp[base=8;tgtFactor=8;numSteps=4]", [8, 8, 4, 1]),
        ("dexp[base=8;tgtFactor=4;numSteps=1]", [2] * 4),
        ("exp[base=-1;tgtFactor=2]", [0] * 4),
    ],
)
def test_rates_by_data_batch(text, expected):
    rate = RATE.parse(RATE.show(RATE.parse(text)))
    assert_allclose([rates.batch_rate(rate, share) for share in (0, 0.25, 0.5, 1)], expected)


@SEEDED
@given(st.integers(2, 50), st.integers(1, 12), st.data())
def test_dexp_takes_the_least_stair_that_reaches_the_progress(stairs, length, data):
    share = data.draw(st.integers(0, stairs * length)) / (stairs * length)
    stair = min(i for i in range(stairs) if share <= (i + 1) / stairs)
    rate = RATE.parse(f"dexp[base=1;tgtFactor=100;numSteps={stairs}]")
    assert rates.batch_rate(rate, share) == pytest.approx(100 ** (-stair / (stairs - 1)))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (StepSchedule("linear"), [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 0]),
        (StepSchedule("linear", warmup=1 / 3, start=0.2, final=0.6), [0.6, 1, 1, 0.9, 0.8, 0.7, 0.6]),
        (StepSchedule("cosine", epochs=1), [1, 0.75, 0.25, 0, 0, 0, 0]),
        (StepSchedule("constant", warmup=0.5, final=0.1, epochs=1.1), [0.5, 1, 1, 1, 0.1, 0.1, 0.1]),
        (StepSchedule("cosine", warmup=1), [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1, 0]),
    ],
)
def test_factors_by_step(schedule, expected):
    assert_allclose(rates.step_factors(schedule, range(7), Progress(0, 3, 6)), expected, atol=1e-12)


def test_the_interval_between_rescalings_grows():
    chosen = np.flatnonzero(rates.rescales(Interval(2, 7), range(20), Progress(0, 10, 20)))
    assert chosen.tolist() == [1, 4, 8, 13]  # the 20th step would need 7 since the 14th, and has 6


def test_every_key_survives_a_checkpoint():
    net = net_with(
        "optW=muon[steps=5;rescale=2-17] optB=adamw[eps=1e-9] schedW=cosine[warmup=0.1;start=0.2;final=0.3] "
        "schedB=constant[epochs=3] wcB=0.5 average=0.99 updatePeriod=3 wball=2 wcNormMin=1 wcNormMax=4 "
        "epsW=dexp[base=0.01;tgtFactor=250;numSteps=4]",
        dialect=2,
    )
    again = Net.from_json(net.to_json())
    assert again.rules == net.rules
    assert again["one"].rates[0].options == {"base": 0.01, "tgtFactor": 250, "numSteps": 4}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("optW=adam", "did you mean 'adamw'"),
        ("optW=adamw[beta=0.9]", "did you mean 'beta2'"),
        ("optW=adamw[beta2=1]", "beta2 must be from 0 to below 1"),
        ("optW=adamw[eps=0]", "eps must be at least"),
        ("optW=adamw[eps=1;eps=2]", "eps is given twice"),
        ("optW=adamw[beta2=0.9,eps=1]", "beta2: expected a number"),
        ("optW=adamw[beta2=0.9", "expected ] at the end"),
        ("optW=adamw momW=1", "adamw needs a momW from 0 to below 1"),
        ("optW=nesterov[a=1]", "nesterov has no options"),
        ("optW=muon[steps=0]", "steps must be from 1 to 16"),
        ("optW=muon[rescale=-1]", "rescale: expected a number of steps"),
        ("optW=muon[rescale=0-5]", "cannot be 0 steps"),
        ("optB=muon", "not for biases"),
        ("schedW=cosin", "did you mean 'cosine'"),
        ("schedW=linear[warmup=100]", "warmup is a share"),
        ("schedB=linear[final=-1]", "cannot be negative"),
        ("average=1", "at most 0.9999999"),
        ("epsW=exp[base=1]", "tgtFactor is missing"),
        ("epsW=exp[base=1;tgtFactor=0]", "tgtFactor must be above 0"),
        ("epsB=dexp[base=1;tgtFactor=2;numSteps=0]", "numSteps must be at least 1"),
        ("updatePeriod=-1", "at least 0"),
        ("wcNormMin=2 wcNormMax=1", "exceeds wcNormMax"),
    ],
)
def test_a_bad_value_is_named_with_its_cause(keys, cause):
    with pytest.raises(ConvnetError, match=rf"params.cfg, line \d+: layer 'one': .*{re.escape(cause)}"):
        net_with(keys, dialect=2)


@SEEDED
@given(
    st.sampled_from(["optW", "schedW", "epsW"]),
    st.sampled_from(["muon", "adamw", "linear", "dexp", "exp"]),
    st.lists(st.sampled_from(["a", "steps", "eps", "epochs", "warmup", "base", "tgtFactor", "rescale"])),
    st.sampled_from(["0", "1", "3e38", "1e-320", "nan", "-1", "", "2147483647", "[", "1-2147483647"]),
)
def test_any_options_train_or_are_refused(key, name, options, value):
    try:
        net = net_with(f"{key}={name}[{';'.join(f'{option}={value}' for option in options[:2])}]")
        model = Model(net, net.initial_state(0), CPU, MINIBATCH, threads=1)
        model.submit_train(model.upload(random_data(net, 6)), 1, progress=Progress(0.5, 2, 8))
        assert model.finish().cases == 6
    except ConvnetError as error:
        assert "one" in str(error)


@pytest.mark.parametrize("optimiser", ["momentum", "muon"])
def test_lookahead_goes_back_to_an_average_that_keeps_ever_more(backend, optimiser):
    device, progress = Device(backend.gpu, backend.precision, "", as_gpu=backend.as_gpu), Progress(0, 1, 5)
    nets = [net_with(f"optW={optimiser} momW=0.5 {keys}") for keys in ("average=0.8 lookahead=2", "")]
    state, data = random_state(nets[1]), random_data(nets[1], MINIBATCH)
    looking, plain = (Model(net, state, device, MINIBATCH, tier=backend.tier, threads=1) for net in nets)
    slow = {key: state[key] for key in ("one/weights/0", "one/biases")}
    for step in range(5):
        plain.load_state({key: values for key, values in looking.state().items() if key in state})
        for model in looking, plain:
            model.submit_train(model.upload(data), step, progress=progress)
        assert looking.finish() == plain.finish()  # so the packed copies have followed too
        expected, keeps = plain.state(), 0.8**2 * (step / 5) ** 3
        if step in (1, 3, 4):
            slow = {key: keeps * values + (1 - keeps) * expected[key] for key, values in slow.items()}
            expected |= slow
        expected |= {part_key(key, "average"): values for key, values in slow.items()}
        for key, values in looking.state().items():
            assert_allclose(values, expected[key], atol=2e-7, err_msg=f"{key} after step {step}")


def test_lookahead_needs_an_average():
    with pytest.raises(ConvnetError, match=r"layer 'one': lookahead .* such as average=0\.95"):
        net_with("lookahead=5")
