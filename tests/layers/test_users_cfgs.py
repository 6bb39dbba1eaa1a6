"""Real users' cfg pairs."""

import csv
import math

import pytest
from nets import convnet, data_spec, random_data, read_quietly, train

from cudaconvnet.model import Model

VERSION_1 = ["civilman628-example-3layer", "civilman628-path1-3layer"]
VERSION_1 += ["olivernina-2fc", "olivernina-80sec", "olivernina-fc-11pct", "olivernina-layers2.gc"]


@pytest.fixture(scope="module")
def index(samples):
    with (samples / "cfg" / "INDEX.tsv").open(encoding="utf-8") as file:
        return {row["folder"]: row for row in csv.DictReader(file, delimiter="\t")}


def pair(samples, name):
    return samples / "cfg" / name / "layers.cfg", samples / "cfg" / name / "params.cfg"


def check(samples, row, status=0):
    definition, parameters = pair(samples, row["folder"])
    flags = [f"--layer-def={definition}", f"--layer-params={parameters}", f"--classes={row['classes']}"]
    return convnet("check", *flags, f"--input-dims={row['input_dims']}", status=status)[1]


def test_version_1_pairs_pass_check_and_their_oddities_are_named(samples, index):
    assert {name for name, row in index.items() if row["dialect"] == "v1"} == set(VERSION_1)
    for name in VERSION_1:
        warnings, oddities = check(samples, index[name]), index[name]["oddities"]
        assert ("no such layer" in warnings) == ("stale-param-section" in oddities), name
        assert ("belongs in the parameter file" in warnings) == ("param-key-in-def-file" in oddities), name


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_pairs_take_training_steps(name, samples, index, fp32_device):
    sizes, classes = map(int, index[name]["input_dims"].split(",")), int(index[name]["classes"])
    net = read_quietly(*pair(samples, name), data_spec(*sizes, classes=classes))
    state = net.initial_state(0)
    model = Model(net, state, fp32_device, minibatch=2)
    # Small inputs, because the net made for gradient checks has weights large enough to saturate its softmax.
    data = {i: m if m.shape[1] == 1 else m / 50 for i, m in random_data(net, 3, classes).items()}
    sums, cases = train(model, data)
    assert cases == 3
    assert all(math.isfinite(value) for values in sums.values() for value in values)
    assert [key for key, values in model.state().items() if (values == state[key]).all()] == []


def test_version_2_pairs_draw_a_warning_or_a_refusal(samples, index):
    assert "cuda-convnet2" in check(samples, index["hunse-grad"])
    assert "cuda-convnet2" in check(samples, index["hunse-mnist-relu"], status=1).splitlines()[-1]
