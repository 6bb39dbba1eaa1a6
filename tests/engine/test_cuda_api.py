"""nvmatrix/cuda_api.h declares NVIDIA's entry points by hand. This holds it against the toolkit's headers."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OURS = (ROOT / "nvmatrix/cuda_api.h").read_text(encoding="utf-8")

PRELUDE = """
#include <cublas_v2.h>
#include <cudaTypedefs.h>
#include <nccl.h>
#include <nvrtc.h>
#include <nvtx3/nvToolsExt.h>

#include <type_traits>

#include "nvmatrix/cuda_api.h"
using namespace nvmatrix::api;

// Handles, device addresses and enums are passed as the plain types of their size.
template <typename A, typename B>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using X = std::remove_pointer_t<A>;
    using Y = std::remove_pointer_t<B>;
    if constexpr (!std::is_void_v<X> && !std::is_void_v<Y>) return alike<X, Y>();
    return std::is_void_v<X>;
  } else {
    return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
  }
}

template <typename R, typename... A, typename S, typename... B>
constexpr bool same_call(R (*)(A...), S (*)(B...)) {
  return alike<R, S>() && (alike<A, B>() && ...);
}
"""

LAYOUTS = {
    ("NcclId", "ncclUniqueId"): {"bytes": "internal"},
    ("LaunchAttribute", "CUlaunchAttribute"): {"id": "id", "value": "value"},
    ("LaunchConfig", "CUlaunchConfig"): {
        "grid": "gridDimX",
        "block": "blockDimX",
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
        "attribute_count": "numAttrs",
    },
}


@pytest.fixture(scope="module")
def headers():
    folder = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    has_nccl = any(Path(place, "nccl.h").exists() for place in (folder, "/usr/include", "/usr/local/include"))
    if not ((folder / "cudaTypedefs.h").exists() and has_nccl and shutil.which("g++")):
        pytest.skip("needs g++ and the headers of a CUDA toolkit and of NCCL")
    return folder


def complaints(headers, claims):
    text = PRELUDE + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    command = ["g++", "-std=c++20", "-fsyntax-only", "-w", f"-I{ROOT}", f"-I{headers}", "-xc++", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True).stderr


def call_claims(headers):
    """The driver hands out the newest form of each call that is no newer than the version we ask for."""
    typedefs = (headers / "cudaTypedefs.h").read_text(encoding="utf-8")
    usual, green = map(int, re.findall(r"ApiVersion = (\d+)", OURS))
    for name in re.findall(r"\bCALL\((cu[A-Z]\w+)", OURS):
        versions = [int(version) for version in re.findall(rf"\*PFN_{name}_v(\d+)\)", typedefs)]
        asked = usual if OURS.index(f"CALL({name},") < OURS.index("GREEN_CALLS") else green
        newest = max(version for version in versions if version <= asked)
        yield f"same_call(decltype(Driver::{name}){{}}, PFN_{name}_v{newest}{{}})"
    for name, table in re.findall(r"(?:CALL\(|POINTER\(|\(\*)((nvrtc|cublas|nccl|nvtx)[A-Z]\w+)", OURS):
        yield f"same_call(decltype({table.title()}::{name}){{}}, decltype(&{name}){{}})"


def test_declarations_match_the_real_headers(headers):
    constants = re.findall(r"constexpr int (k\w+) = \d+; +// (\w+)", OURS)
    assert len(constants) == OURS.count("constexpr int") - 2, "each but the versions names NVIDIA's constant"
    claims = [*call_claims(headers), *(f"{ours} == {theirs}" for ours, theirs in constants)]
    assert len(claims) > len(constants) + OURS.count(" CALL(")
    for (ours, theirs), members in LAYOUTS.items():
        claims.append(f"sizeof({ours}) == sizeof({theirs})")
        claims += [f"offsetof({ours}, {a}) == offsetof({theirs}, {b})" for a, b in members.items()]
    assert complaints(headers, claims) == ""


def test_a_wrong_declaration_would_be_caught(headers):
    outdated = "same_call(decltype(Driver::cuMemAlloc){}, (int (*)(unsigned*, unsigned)){})"
    assert "static assertion failed" in complaints(headers, [outdated])
