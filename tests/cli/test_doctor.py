"""`convnet doctor`, on sound and broken installations."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import emulator
from cudaconvnet.cli.diagnosis import installation
from cudaconvnet.engine import native

needs_emulator = pytest.mark.skipif(bool(emulator.missing()), reason=str(emulator.missing()))


def doctor(*flags, **variables):
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"} | variables
    command = [sys.executable, "-m", "cudaconvnet", "doctor", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert done.stderr == ""
    return done.returncode, done.stdout


@pytest.fixture
def copy(tmp_path):
    """A copy of the package to break, and a function that runs the copy's command."""
    package = tmp_path / "cudaconvnet"
    shutil.copytree(installation.PACKAGE, package, ignore=shutil.ignore_patterns("*blas*", "_convnet.c*"))
    shutil.copy(native.load().__file__, package)
    # An editable installation would put the sound package first, in the doctor's child process too.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [each for each in sys.meta_path if 'editable' not in repr(each)]"
    )

    def run(*arguments):
        path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
        environment = os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}
        script = ["-c", *arguments] if arguments else ["-m", "cudaconvnet", "doctor"]
        done = subprocess.run([sys.executable, *script], env=environment, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode()

    return package, run


def test_a_machine_without_a_gpu_is_sound(tmp_path):
    absent = str(tmp_path / "absent")
    status, text = doctor(CUDACONVNET_DRIVER=absent, CUDACONVNET_NVRTC=absent, CUDACONVNET_CUBLAS=absent)
    assert status == 0, text
    topics = [line.split()[0] for line in text.splitlines() if line and not line.startswith("Needs")]
    assert topics == [
        "Python",
        "Package",
        "Cache",
        "Engine",
        "BLAS",
        "CPU",
        "Driver",
        "NVRTC",
        "cuBLAS",
        "No",
    ]
    assert "passed the fp32 self-test" in text


def test_each_gpu_is_described_and_tried(gpu):
    status, text = doctor()
    assert status == 0, text
    assert f"{gpu.name}, compute capability {gpu.capability / 10}, {gpu.multiprocessors} SMs" in text
    assert "GPU 0       passed the fp32 self-test" in text
    assert ("GPU 0       passed the bf16 self-test" in text) == (gpu.capability >= 80)


def test_speed_checks_each_family_and_times_two_nets(gpu, pytestconfig):
    if pytestconfig.getoption("emulate_gpu"):
        pytest.skip("this takes the emulator hours")
    status, text = doctor("--speed")
    assert status == 0, text
    assert (text.count("% from the plain kernels"), text.count("images a second")) == (5, 2)


@needs_emulator
@pytest.mark.parametrize(
    ("machine", "problem", "fix"),
    [
        ({"EMULATED_DRIVER": "11080"}, "supports only CUDA 11.8", "install NVIDIA's current driver"),
        ({"EMULATED_DRIVER": "12040"}, "NVRTC 13 is too new", "cudaconvnet[cuda12]"),
        ({"EMULATED_CAPABILITY": "61"}, "6.1, too old for NVRTC 13", "cudaconvnet[cuda12]"),
        ({"EMULATED_CAPABILITY": "35"}, "the oldest supported is 5.0", "--device=cpu"),
        ({"CUDACONVNET_NVRTC": "/absent"}, "NVRTC could not be loaded", "cudaconvnet[cuda13]"),
    ],
)
def test_each_gpu_problem_comes_with_its_fix(machine, problem, fix):
    status, text = doctor(**emulator.environment() | machine)
    assert status == 1
    complaint, remedy = text.split("PROBLEM: ")[1].splitlines()[:2]
    assert problem in complaint
    assert fix in remedy


def test_an_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDACONVNET_CACHE", str(tmp_path / "file" / "cache"))
    assert "CUDACONVNET_CACHE" in list(installation.examine())[-1].fix


def test_a_missing_library_is_named_with_its_importer_and_remedy(copy):
    module = Path(native.load().__file__)
    blas = next(module.parent.glob("*scipy_openblas*"), None)
    if blas is None:
        pytest.skip("this build keeps no OpenBLAS beside the module")
    package, run = copy
    status, text = run()
    assert status == 1
    assert f"{blas.name}, needed by {module.name}, is missing" in text
    assert f"Fix: it belongs in {package}; install cudaconvnet again" in text
    assert (
        "`convnet doctor` finds the cause" in run("from cudaconvnet.engine import native; native.load()")[1]
    )


def test_a_module_for_another_python(copy):
    package, run = copy
    (package / Path(native.load().__file__).name).rename(package / "_convnet.cp39-win_amd64.pyd")
    status, text = run()
    assert status == 1
    assert "_convnet.cp39-win_amd64.pyd is for another Python" in text


def test_a_broken_numpy(copy):
    package, run = copy
    (package.parent / "numpy.py").write_text("raise ImportError('DLL load failed')")
    status, text = run()
    assert status == 1
    assert "numpy       PROBLEM: cannot be imported: DLL load failed" in text


def test_the_doctor_survives_a_crash(copy):
    package, run = copy
    (package.parent / "numpy.py").write_text("import os; os._exit(77)")
    status, text = run()
    assert status == 1
    assert "the check died with status 77" in text
