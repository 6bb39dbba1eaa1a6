"""The engine's bindings. Private: the C++ headers named below say what each call means."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

_Shape = tuple[int, int, int]  # channels, height, width

_Floats = NDArray[np.float32]
_Mode = Literal["train", "test", "gradient"]
_Part = Literal["weights", "increments", "gradient", "squares", "pending", "average"]

def describe_build() -> str: ...

# nvmatrix/error.h, gpu.h, compiler.h

class DeviceError(RuntimeError): ...
class OutOfMemory(RuntimeError): ...

class GpuProperties:
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int
    memory_bytes: int
    clock_khz: int
    l2_bytes: int
    gigabytes_per_second: int
    drives_screen: bool
    tensor_rate: int
    def __init__(
        self,
        name: str,
        capability: int,
        multiprocessors: int,
        shared_bytes: int,
        memory_bytes: int,
        clock_khz: int = ...,
        l2_bytes: int = ...,
        gigabytes_per_second: int = ...,
        drives_screen: bool = False,
    ) -> None: ...

def set_library_finder(finder: Callable[[str], str]) -> None: ...
def set_helpers(start: Callable[[str, list[str], list[str]], object]) -> None: ...
def set_kernel_cache(folder: str, most_bytes: int = ...) -> None: ...
def list_gpus() -> list[GpuProperties]: ...
def free_host_bytes() -> int: ...
def free_gpu_bytes(gpu: int) -> int: ...
def compile_kernels(
    sources: Sequence[tuple[str, str]], capability: int, oldest_capability: int | None = None
) -> list[str]:
    """Compiles (name, text) pairs and returns their logs."""

class Compilation:
    kernels: int
    finished_kernels: int
    def wait_for(self, seconds: float) -> bool: ...
    def cancel(self) -> None: ...

def driver_version() -> int: ...
def nvrtc_version() -> int: ...
def nvrtc_capabilities() -> list[int]: ...
def cublas_version() -> int: ...
def describe_cpu_blas() -> str: ...
def available_cores() -> int: ...

# nvmatrix/nvmatrix.h, operations.h

class Operation:
    __members__: dict[str, Operation]

class Matrix:
    rows: int
    columns: int
    gpu: int
    address: int
    strides: tuple[int, int]
    def __init__(self, rows: int, columns: int, gpu: int, /) -> None: ...
    def slice(self, top: int, bottom: int, left: int, right: int, /) -> Matrix: ...
    def transposed(self) -> Matrix: ...
    def reshaped(self, rows: int, columns: int, /) -> Matrix: ...
    def copy(self, gpu: int, /) -> Matrix: ...
    def write(self, values: NDArray[Any], /) -> None: ...
    def read(self) -> _Floats: ...

def apply(operation: Operation, a: Matrix, b: Matrix, out: Matrix, /) -> None: ...
def reduce_columns(operation: Operation, matrix: Matrix, /) -> Matrix: ...
def add_product(a: Matrix, b: Matrix, out: Matrix, alpha: float, beta: float, /) -> None: ...
def fill_uniform(out: Matrix, seed: int, /) -> None: ...
def fill_normal(out: Matrix, seed: int, /) -> None: ...

# nvmatrix/foreign.h.

class ForeignJob:
    pack_bytes: ForeignJob
    pack_floats: ForeignJob
    find_outside: ForeignJob
    take_moments: ForeignJob

def read_foreign(
    job: ForeignJob,
    gpu: int,
    address: int,
    kind: int,
    scalar_bytes: int,
    offsets: NDArray[Any],
    extents: Sequence[int],
    strides: Sequence[int],
    low: float,
    high: float,
    /,
) -> Matrix: ...
def describe_dlpack(capsule: object, /) -> tuple[int, int, int, list[int], list[int] | None]:
    """The address, the kind of scalar, its bits, the extents, and the strides in elements."""

def to_dlpack(matrix: Matrix, /) -> object: ...
def reading_stream(gpu: int, /) -> int: ...
def read_after(gpu: int, stream: int, /) -> None: ...
def gpu_holding(address: int, /) -> int: ...

# cudaconv/ir/graph.h, ops.h.

class Graph:
    def __init__(self) -> None: ...
    def param(
        self,
        name: str,
        *,
        positions: int = 1,
        channels: int,
        taps: int = 1,
        filters: int = 1,
        trainable: bool,
        optimiser: str = "momentum",
        rounds: int = 3,
        period: int = 1,
        averaged: bool = False,
        spread: tuple[float, float] = (0.0, 0.0),
        ball: float = 0.0,
        ball_by_position: bool = False,
        clip: float = 0.0,
    ) -> int: ...
    def add(self, op: str, layer: str, inputs: Sequence[int], shape: _Shape, /, **fields: object) -> int:
        """Adds a node, and returns its number. A map is a dense matrix, and an enum's member its name."""
    def add_variant(self, variant: Graph) -> int: ...

# cudaconv/runtime/engine.h, passes/schedule.h

class Ranks:
    @staticmethod
    def on_cpus(rank: int, count: int, sum: Callable[[_Floats], None]) -> Ranks:
        """`sum` adds up the ranks' arrays in place. It is called on the engine's threads."""
    @staticmethod
    def on_gpus(rank: int, count: int, gpu: int, id: bytes) -> Ranks:
        """Waits until every rank has come with the same id."""

def new_gpu_group_id() -> bytes: ...
def nccl_version() -> int: ...

class Settings:
    def __init__(
        self,
        *,
        minibatch: int,
        gpu: int = -1,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        tier: Literal["plain", "mma", "hopper"] = "hopper",
        threads: int = 0,
        debug: bool = False,
        ranks: Ranks | None = None,
        tiled: bool = False,
        as_gpu: GpuProperties | None = None,
        exactly: bool = False,
    ) -> None: ...

class Goal:
    def __init__(
        self,
        mode: _Mode,
        *,
        costs: bool = True,
        outputs: Sequence[int] = (),
        resting: Sequence[int] = (),
        variant: int = 0,
    ) -> None: ...

class Batch:
    @property
    def cases(self) -> int: ...

class Result:
    cases: int
    costs: list[list[float]]
    outputs: list[_Floats]  # each (cases, features)
    case_costs: _Floats

class KernelProfile:
    name: str
    layers: list[str]
    microseconds: float
    flops: float
    bytes: float
    registers: int
    occupancy: float
    stages: list[tuple[str, float]]

class Engine:
    def __init__(self, graph: Graph, settings: Settings) -> None: ...
    def read(self, param: int, part: _Part) -> _Floats:
        """Flat, in the original's order."""
    def write(self, param: int, part: _Part, values: _Floats) -> None:
        """Takes any shape of the right size, in logical row-major order."""
    def loss_scale(self) -> float: ...
    def set_loss_scale(self, scale: float | None) -> None: ...
    def set_rule(
        self,
        param: int,
        *,
        rate: float,
        momentum: float,
        decay: float,
        cases: int = 0,
        square_momentum: float = 0.999,
        epsilon: float = 1e-8,
        polynomial: tuple[float, float, float] = (1.0, 0.0, 0.0),
        average_keeps: float = 0.0,
        rates: _Floats = ...,
        rescales: Sequence[bool] = (),
        pulls: _Floats = ...,
    ) -> None: ...
    def upload(
        self,
        matrices: Sequence[NDArray[Any] | tuple[Matrix, str, int, int] | None],
        *,
        share_of: int | None = None,
    ) -> Batch:
        """Each is (cases, features), uint8 or float32, with any strides: pass a classic matrix's `.T`.

        A tuple is memory of the engine's GPU, which the batch takes over: with its type, cases and features.
        """
    def prepare(self, goals: Sequence[Goal]) -> None: ...
    def submit(
        self,
        batch: Batch,
        goal: Goal,
        *,
        seed: int = 0,
        first_step: int = 0,
        view: tuple[int, int, bool] | None = None,
        shuffle: bool = False,
        epoch: int = 0,
        batch_number: int = 0,
        minibatches: tuple[int, int] | None = None,
        rows_to: Matrix | None = None,
        order: NDArray[np.int32] | None = None,
    ) -> None: ...
    def rehearse(
        self, batch: Batch, goal: Goal, *, minibatches: tuple[int, int] | None = None, queued: int = 1
    ) -> None: ...
    def finish(self) -> Result: ...
    def describe(self, goal: Goal) -> str: ...
    def profile(self, batch: Batch, goal: Goal) -> list[KernelProfile]: ...

def planned_memory(graph: Graph, settings: Settings, goals: Sequence[Goal], gpu: GpuProperties) -> int: ...
def describe_plan(graph: Graph, settings: Settings, goal: Goal, gpu: GpuProperties) -> str: ...
def compile_ahead(graph: Graph, settings: Settings, goals: Sequence[Goal], learns: bool) -> Compilation: ...
def planned_kernels(
    graph: Graph, settings: Settings, goal: Goal, gpu: GpuProperties
) -> list[tuple[str, str, int]]:
    """Each one's name, text and bytes of shared memory."""
