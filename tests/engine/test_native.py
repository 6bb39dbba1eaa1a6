"""Which GPU is taken, and which of the installed CUDA libraries."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from cudaconvnet.engine import native

# Capability, SMs and MHz.
CARDS = {
    "Tesla K80": (37, 13, 875),
    "GeForce GTX 750": (50, 4, 1085),
    "GeForce GTX 1080 Ti": (61, 28, 1582),
    "Tesla T4": (75, 40, 1590),
    "Tesla V100": (70, 80, 1530),
    "GeForce RTX 3060": (86, 28, 1777),
    "L4": (89, 58, 2040),
    "GeForce RTX 4090": (89, 128, 2520),
    "GeForce RTX 5060": (120, 30, 2497),
    "A100": (80, 108, 1410),
    "H100": (90, 132, 1980),
}


@pytest.fixture
def machine(monkeypatch):
    properties = native.load().GpuProperties

    def install(*names, driver=13000):
        gpus = [
            properties(name, c, sms, 48 << 10, 8 << 30, 1000 * mhz)
            for name in names
            for c, sms, mhz in [CARDS[name]]
        ]
        engine = SimpleNamespace(
            list_gpus=lambda: gpus,
            driver_version=lambda: driver,
            nvrtc_version=lambda: 12090,
            nvrtc_capabilities=lambda: [50],
            DeviceError=RuntimeError,
        )
        monkeypatch.setattr(native, "load", lambda: engine)

    return install


@pytest.mark.parametrize(
    ("faster", "slower", "precision"),
    [
        ("A100", "GeForce RTX 3060", None),
        ("A100", "GeForce RTX 3060", "fp32"),
        ("A100", "L4", None),
        ("A100", "GeForce RTX 4090", None),
        ("GeForce RTX 4090", "A100", "fp32"),
        ("H100", "GeForce RTX 5060", None),
        ("GeForce RTX 3060", "GeForce GTX 1080 Ti", None),
        ("Tesla V100", "Tesla T4", "fp32"),
        ("Tesla T4", "Tesla V100", None),
        ("GeForce GTX 750", "Tesla K80", None),
    ],
)
def test_the_fastest_card_is_taken(faster, slower, precision, machine):
    for names in (faster, slower), (slower, faster):
        machine(*names)
        assert native.choose_device("auto", precision=precision).gpu == names.index(faster)


@pytest.mark.parametrize(
    ("card", "as_gpu", "wanted", "chosen"),
    [
        ("Tesla T4", None, None, "fp16"),
        ("Tesla T4", None, "bf16", "fp32"),
        ("Tesla V100", None, "fp16", "fp32"),
        ("H100", None, None, "bf16"),
        ("H100", None, "fp16", "fp16"),
        ("H100", "t4", None, "fp16"),
        ("Tesla T4", "a100", None, "fp16"),
    ],
)
def test_the_precision_is_the_fastest_or_the_wanted_or_fp32(card, as_gpu, wanted, chosen, machine):
    machine(card)
    assert native.choose_device("auto", -1, wanted, as_gpu, stated=False).precision == chosen


@pytest.mark.parametrize(
    ("cards", "driver", "older"),
    [
        (["A100"], 13000, False),
        (["A100", "Tesla K80"], 13000, False),
        (["A100"], 12040, True),
        (["A100", "Tesla V100"], 13000, True),
    ],
)
@pytest.mark.parametrize("library", ["nvrtc", "cublas"])
def test_version_12_is_taken_where_13_cannot_serve(
    library, cards, driver, older, machine, tmp_path, monkeypatch
):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    wheel = {"nvrtc": "nvidia_cuda_nvrtc_cu12", "cublas": "nvidia_cublas_cu12"}[library]
    on_windows = {"nvrtc": "nvrtc64_120_0.dll", "cublas": "cublas64_12.dll"}[library]
    file = tmp_path / (on_windows if sys.platform == "win32" else f"lib{library}.so.12")
    file.touch()
    (tmp_path / f"{wheel}-12.9.dist-info").mkdir()
    (tmp_path / f"{wheel}-12.9.dist-info" / "RECORD").write_text(f"{file.name},,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(f"CUDACONVNET_{library.upper()}", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: None)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda _: SimpleNamespace(abs_path="13"))
    machine(*cards, driver=driver)
    assert native.find_library(library) == (str(file) if older else "13")
