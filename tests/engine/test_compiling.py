"""Kernels in parts, in other processes and in the background. These need NVRTC, but no GPU."""

import io
import re
import sys
from types import SimpleNamespace

import pytest
from test_example_kernels import GPUS
from test_kernel_cache import KERNEL, cache  # noqa: F401

from cudaconvnet.engine import native
from cudaconvnet.engine.nvrtc_helper import Helper
from cudaconvnet.outputs import compile_progress
from oracle.backends import engine_graph
from oracle.stacks import stack

NEXT_PART = "\n// ---- The next part ----\n\n"
pytestmark = pytest.mark.skipif("config.getoption('emulate_gpu')", reason="the emulator stands in for NVRTC")


def part(factor):
    """With a table, a function and an early return, whose names every part has."""
    return f"""__device__ float table[4] = {{{factor}, 2, 3, 4}};
    __device__ __noinline__ float scaled(int i) {{ return table[i & 3] * {factor}; }}
    extern "C" __global__ void both(float* out) {{
      extern __shared__ float held[];
      if (threadIdx.x > {factor}) return;
      out[{factor}] = held[threadIdx.x] + scaled(threadIdx.x);
    }}"""


def compiled(*factors, capability=80, oldest=None):
    source = "both", NEXT_PART.join(map(part, factors))
    return native.load().compile_kernels([source], capability, oldest)[0]


def test_parts_keep_their_own_names_and_all_run(cache):  # noqa: F811
    assert "'both' for 'sm_80'" in compiled(5, 7)
    compiled(5, 7, capability=990)  # whose PTX is kept
    (ptx,) = (
        text
        for file in cache.iterdir()
        if b"end_of_part_1:" in (text := file.read_bytes()) and b"ELF" not in text
    )
    kernel = ptx.decode(errors="replace").partition(".entry both")[2]
    assert re.findall(r"st\.global\.[fb]32\s+\[%\w+\+(\d+)\]", kernel) == ["20", "28"]
    assert re.findall(r"scaledi_of_part_(\d)", kernel) == ["0", "1"]
    assert kernel.count("ret;") == 1


def test_an_edit_compiles_only_its_own_part_again(cache):  # noqa: F811
    compiled(1, 2, 3)
    assert len(list(cache.iterdir())) == 4
    compiled(1, 9, 3)
    assert len(list(cache.iterdir())) == 6


def test_the_result_does_not_depend_on_what_was_cached(cache):  # noqa: F811
    def image():
        compiled(1, 2, 3)
        (found,) = (file for file in cache.iterdir() if b"\x7fELF" in file.read_bytes())
        contents = found.read_bytes()
        found.unlink()
        return contents[contents.index(b"\x7fELF") :]

    assert image() == image()


def test_an_older_gpus_instructions_are_assembled_for_the_one_at_hand(cache):  # noqa: F811
    assert "'both' for 'sm_86'" in compiled(1, capability=86, oldest=80)
    assert sum(b".target sm_80" in file.read_bytes() for file in cache.iterdir()) == 1


def test_a_part_names_nothing_of_the_others():
    engine, net = native.load(), stack("3x32x32 conv:32:5 max:3:2 conv:32:5 max:3:2 conv:64:3", 1)
    plan = engine_graph(net), engine.Settings(minibatch=128, precision="bf16"), engine.Goal("train")
    parts = engine.planned_kernels(*plan, engine.GpuProperties(*GPUS["sm_90a"]))[0][1].split(NEXT_PART)
    assert len(parts) > 4
    for text in parts:
        declared = re.findall(r"struct (S\d+)", text)
        assert declared == [f"S{n}" for n in range(len(declared))]
        assert set(declared) == set(re.findall(r"<(S\d+)>", text))


def test_like_layers_share_the_code_of_their_update():
    engine, net = native.load(), stack("16x4x4" + " conv:16:3" * 6, 1)
    plan = engine_graph(net), engine.Settings(minibatch=1, tier="plain"), engine.Goal("train")
    (text,) = (
        k[1] for k in engine.planned_kernels(*plan, engine.GpuProperties(*GPUS["sm_80"])) if "update" in k[0]
    )
    assert text.count("At<") == len(net.params) > 2 * text.count("update<")


def test_a_helper_makes_the_same_image_and_survives_a_bad_source(cache):  # noqa: F811
    native.load().compile_kernels([KERNEL], 80)
    (entry,) = cache.iterdir()
    helper = Helper(native.find_library("nvrtc"), [], [])
    flags = ["-std=c++20", "-default-device", "--gpu-architecture=sm_80", "--ptxas-options=-v"]
    flags += ["--no-cache"] * (native.load().nvrtc_version() >= 12090)
    assert helper.compile("bad", "not C++", flags, True) is None
    image, log = helper.compile(*KERNEL, flags, True)
    helper.close()
    assert entry.read_bytes().endswith(image) and b"'fill' for 'sm_80'" in log


@pytest.mark.parametrize("python", [sys.executable, "absent"])
def test_a_helper_that_cannot_work_leaves_the_source_to_its_caller(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    helper = Helper("no such library", [], [])
    assert helper.compile(*KERNEL, [], True) is None and helper.compile(*KERNEL, [], True) is None
    helper.close()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_shows_how_many_kernels_are_done(monkeypatch, is_terminal):
    def wait_for(_):
        compilation.finished_kernels += 1
        return compilation.finished_kernels >= 5

    compilation, shown = SimpleNamespace(kernels=5, finished_kernels=0, wait_for=wait_for), io.StringIO()
    shown.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", shown)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    compile_progress.watch(compilation)
    assert compilation.finished_kernels == 5
    assert "3/5 kernels" in shown.getvalue() if is_terminal else not shown.getvalue()
