import subprocess
import sys

import pytest

from cudaconvnet.options.settings import GPU_PROFILES
from nets import EXAMPLE_PAIRS, ROOT, convnet

FLAGS = ["check", f"--layer-def={EXAMPLE_PAIRS['19pct'][0]}", f"--layer-params={EXAMPLE_PAIRS['19pct'][1]}"]


def rows(*flags):
    out, err = convnet(*FLAGS, *flags)
    assert not err
    return {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}


@pytest.mark.parametrize("dims", ["3072,1", "3x32x32, 1"])
def test_table(dims):
    table = rows(f"--input-dims={dims}")
    weights, outputs = 3 * 25 * 32 + 32, 32 * 32 * 32
    memory = 4 * (3 * weights + 2 * 128 * outputs) / 2**20
    assert table["conv1"] == ["conv", "32x32x32", "2,432", f"{151 * outputs:,}", f"{memory:.1f}", "MiB"]
    assert table["pool3"][:2] == ["pool", "64x4x4"]
    assert table["Total"][0] == "89,578"


@pytest.mark.parametrize("gpu", GPU_PROFILES)
def test_the_plan_for_a_card_that_is_not_here(gpu):
    small, large = (convnet("check", "resnet20", f"--as-gpu={gpu}", f"--mini={n}")[0] for n in (8, 100_000))
    assert "launches a step" in small and "wgmma" not in small
    assert f"In {'fp16' if gpu.startswith('t4') else 'bf16'}, training takes" in small
    assert "smaller minibatch" in large and "smaller minibatch" not in small


def test_keys_show_defaults_and_overrides():
    keys = rows("--input-dims=3072,1", "--keys", "--set=conv*.epsW=0.5")["[conv2]"]
    assert {"inputs=pool1_neuron", "groups=1", "epsW=0.5"} <= set(keys)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--input-dims=3072"], 1, "no matrix 1"),
        (["--input-dims=3000,1"], 1, "not a square image"),
        (["--input-dims=3072,1", "--classes=7"], 1, "7 classes"),
        (["--input-dims=3072,1", "--layer-def=absent.cfg"], 1, "cannot read the cfg file absent.cfg"),
        (["--input-dims=32x32,1"], 2, "expected sizes such as"),
        (["--input-dims=3072,1", "--mini=0"], 2, "positive"),
        ([], 2, "--input-dims"),
    ],
)
def test_refusals(flags, status, cause):
    assert cause in convnet(*FLAGS, *flags, status=status)[1]


def test_needs_no_engine_and_allocates_no_weights():
    script = """
import sys, tracemalloc
sys.path.append(sys.argv.pop(1))
from cudaconvnet.cli import main as cli
from cudaconvnet.cli import check
tracemalloc.start()
assert cli.main() == 0
assert tracemalloc.get_traced_memory()[1] < 10 << 20
assert "cudaconvnet._convnet" not in sys.modules
"""
    flags = [*FLAGS, "--input-dims=3072,1", "--set=fc10.outputs=2000000"]
    result = subprocess.run(
        [sys.executable, "-c", script, ROOT / "python", *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "2,050,000,000" in result.stdout
