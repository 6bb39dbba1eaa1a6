"""The keys that say how a layer's weights and biases learn. docs/reference/learning.md gives the formulas."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from cudaconvnet.net.layers.base import Layer, require
from cudaconvnet.net.layers.keys import (
    BOOL,
    FLOAT,
    INT,
    Kind,
    expect,
    key,
    listed,
    parameter,
    parse_float,
    parse_options,
    with_options,
)
from cudaconvnet.net.layers.optimisers import MOST_KEPT, OPTIMISER, Momentum, Optimiser


@dataclass(frozen=True)
class StepSchedule:
    """A factor of the rate, which changes with every minibatch."""

    name: str = "constant"
    warmup: float = 0.0
    start: float = 0.0
    final: float = 0.0
    epochs: float = 0.0  # 0 is the whole run
    at: tuple[float, ...] = ()  # the shares of its length at which `step` drops
    factor: float = 0.1

    def __post_init__(self) -> None:
        expect(0 <= self.warmup <= 1, "warmup is a share of the schedule, from 0 to 1")
        expect(min(self.start, self.final, self.epochs) >= 0, "start, final and epochs cannot be negative")
        shares = bool(self.at) and all(0 < share < 1 for share in self.at)
        expect(shares or self.name != "step", "at must list shares of the schedule, as in at=0.5,0.75")
        expect(0 < self.factor <= 1, "factor must be above 0, and at most 1")

    def __str__(self) -> str:
        kinds = _STEP_SCHEDULES[self.name].items()
        options = {option: kind.show(value) for option, kind in kinds if (value := getattr(self, option))}
        return with_options(self.name, options)

    @property
    def varies(self) -> bool:
        return self != StepSchedule()


class Rate(float):
    """One of cuda-convnet2's schedules, which change with every data batch. As a number it is its base."""

    kind: str
    target: float
    stairs: int

    def __new__(cls, base: float, kind: str = "linear", target: float = 1.0, stairs: int = 1) -> "Rate":
        rate = super().__new__(cls, base)
        rate.kind, rate.target, rate.stairs = kind, target, stairs
        return rate

    @property
    def options(self) -> dict[str, float]:
        values = float(self), self.target, self.stairs
        return dict(zip(_RATES[self.kind], values, strict=False))

    def __str__(self) -> str:
        return with_options(self.kind, self.options)


_STEP_SCHEDULES = dict.fromkeys(
    ("constant", "linear", "cosine"), dict.fromkeys(("warmup", "start", "final", "epochs"), FLOAT)
)
_STEP_SCHEDULES["step"] = {"at": listed("floats", parse_float), "factor": FLOAT} | _STEP_SCHEDULES["constant"]
_RATES: dict[str, dict[str, Kind]] = {
    "const": {"base": FLOAT},
    "linear": {"base": FLOAT, "tgtFactor": FLOAT},
    "exp": {"base": FLOAT, "tgtFactor": FLOAT},
    "dexp": {"base": FLOAT, "tgtFactor": FLOAT, "numSteps": INT},
}


def _parse_step_schedule(text: str) -> StepSchedule:
    name, options = parse_options(text, "schedule", _STEP_SCHEDULES)
    return StepSchedule(name, **options)


def _parse_rate(text: str) -> float:
    if "[" not in text:
        return parse_float(text)
    kind, options = parse_options(text, "schedule", _RATES)
    for option in _RATES[kind]:
        expect(option in options, f"{option} is missing")
    base: float = options["base"]
    if kind == "const":
        return base
    expect(options["tgtFactor"] > 0, "tgtFactor must be above 0")
    expect(options.get("numSteps", 1) >= 1, "numSteps must be at least 1")
    return Rate(base, kind, options["tgtFactor"], options.get("numSteps", 1))


RATE = Kind(
    "rate", _parse_rate, lambda rate: str(rate) if isinstance(rate, Rate) else FLOAT.show(rate), decimal=True
)
_SCHEDULE = Kind("schedule", _parse_step_schedule)


class Rule(NamedTuple):
    """All that a layer says about how one of its arrays learns."""

    rate: float
    momentum: float
    decay: float
    optimiser: Optimiser
    schedule: StepSchedule
    period: int
    average: float
    spread: tuple[float, float] = (0.0, 0.0)
    ball: float = 0.0
    ball_by_position: bool = False
    clip: float = 0.0
    lookahead: int = 0


class Learner(Layer):
    """A layer with a matrix for each input, and biases."""

    local: ClassVar[bool] = False  # whether each position has filters of its own

    weighted: bool = True  # only a layer of scales can do without
    biased: bool = key("bias", BOOL, "0 leaves out the biases, and the keys that train them.", default=True)
    rates: tuple[float, ...] = parameter(
        "epsW", RATE, "Learning rate; 0 freezes the weights.", per_input=True, trains="weighted"
    )
    momenta: tuple[float, ...] = parameter("momW", FLOAT, "Momentum.", per_input=True, trains="weighted")
    decays: tuple[float, ...] = parameter(
        "wc", FLOAT, "Weight decay.", per_input=True, trains="weighted", version_2={"default": 0.0}
    )
    bias_rate: float = parameter("epsB", RATE, "Learning rate of the biases.", trains="biased")
    bias_momentum: float = parameter("momB", FLOAT, "Momentum of the biases.", trains="biased")
    bias_decay: float = parameter("wcB", FLOAT, "Decay of the biases.", default=0.0, trains="biased")
    optimiser: Optimiser = parameter(
        "optW", OPTIMISER, "The weights' [optimiser](learning.md#optimisers).", default=Momentum()
    )
    bias_optimiser: Optimiser = parameter(
        "optB", OPTIMISER, "That of the biases.", default=Momentum(), trains="biased"
    )
    schedule: StepSchedule = parameter(
        "schedW",
        _SCHEDULE,
        "A [factor of `epsW`](learning.md#schedules) for each step.",
        default=StepSchedule(),
    )
    bias_schedule: StepSchedule = parameter(
        "schedB", _SCHEDULE, "The same for `epsB`.", default=StepSchedule(), trains="biased"
    )
    average: float = parameter(
        "average",
        FLOAT,
        "Above 0, tests use an [average](learning.md#averaged-weights) that keeps this share each step.",
        default=0.0,
        at_least=0,
        at_most=MOST_KEPT,
    )
    lookahead: int = parameter(
        "lookahead",
        INT,
        "Above 0, the weights [go back to that average](learning.md#lookahead) after every so many updates.",
        default=0,
        at_least=0,
    )
    clip: float = parameter(
        "clipNorm",
        FLOAT,
        "Above 0, its gradient is [clipped](learning.md#clipping) where the whole net's has a larger norm.",
        default=0.0,
        at_least=0,
    )
    period: int = parameter(
        "updatePeriod", INT, "Minibatches in one update; 0 counts as 1.", default=0, at_least=0, only_in=2
    )
    balls: tuple[float, ...] = parameter(
        "wball",
        FLOAT,
        "Above 0, the [norm](learning.md#limits) of each filter.",
        default=0.0,
        per_input=True,
        only_in=2,
    )

    def check(self) -> None:
        weights, biases = self.optimiser, self.bias_optimiser
        problem = "lookahead goes back to an average of the weights, so it needs a key such as average=0.95"
        require(self.average > 0 or not self.lookahead, "lookahead", problem)
        require(not biases.needs_matrix, "optB", f"{biases.name} is for matrices, not for biases")
        require(
            not (self.local and weights.needs_matrix), "optW", f"{weights.name} is for conv and fc layers"
        )
        for name, momenta, optimiser in (
            ("momW", self.momenta, weights),
            ("momB", [self.bias_momentum], biases),
        ):
            in_range = all(0 <= momentum <= MOST_KEPT for momentum in momenta)
            problem = f"{optimiser.name} needs a {name} from 0 to below 1"
            require(in_range or not optimiser.averages_gradients, name, problem)

    def weight_rule(self, index: int) -> Rule:
        return Rule(
            self.rates[index],
            self.momenta[index],
            self.decays[index],
            self.optimiser,
            self.schedule,
            max(self.period, 1),
            self.average,
            ball=self.balls[index],
            ball_by_position=self.local,
            clip=self.clip,
            lookahead=self.lookahead,
        )

    def bias_rule(self) -> Rule:
        return Rule(
            self.bias_rate,
            self.bias_momentum,
            self.bias_decay,
            self.bias_optimiser,
            self.bias_schedule,
            max(self.period, 1),
            self.average,
            clip=self.clip,
            lookahead=self.lookahead,
        )
