import pytest

from cudaconvnet.native import Device


@pytest.fixture(params=["cpu", "gpu"])
def fp32_device(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return Device(0 if request.param == "gpu" else -1, "fp32", request.param)
