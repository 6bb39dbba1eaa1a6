"""Which program a cfg pair was written for: cuda-convnet (dialect 1) or cuda-convnet2 (dialect 2).

The two give some of the same keys, flags and provider names different meanings.
"""

import re
from typing import Literal, NamedTuple

from cudaconvnet.net.cfg import CfgFile
from cudaconvnet.support.errors import warn

Dialect = Literal[1, 2]


class Conventions(NamedTuple):
    """What the two programs do differently, other than reading keys."""

    program: str = "cuda-convnet"
    proportional_steps: bool = False  # a short last minibatch makes a shorter step
    every_classifier_averages: bool = False  # in a multiview test, and not only the one that is named
    test_frequency: int = 50
    cifar_crops: bool = False  # that provider crops, mirrors, and subtracts --scalar-mean as well as the mean
    resumes_in_place: bool = False  # a run goes on in the folder of that program's checkpoint
    detailed_console: bool = False  # with GPU lists, progress, the mean of the last tests, and ratios
    smooths_test_curve: bool = False
    local_plane: int | None = None  # the filter of a local layer that is drawn at every position


CONVENTIONS: dict[Dialect, Conventions] = {
    1: Conventions(),
    2: Conventions(
        program="cuda-convnet2",
        proportional_steps=True,
        every_classifier_averages=True,
        test_frequency=57,
        cifar_crops=True,
        resumes_in_place=True,
        detailed_console=True,
        smooths_test_curve=True,
        local_plane=0,
    ),
}

_PARAMETERS_OF_VERSION_2 = {"wball", "wcnormmax", "updateperiod", "mindiv", "topk", "keep", "coeffs"}
_SCHEDULE = re.compile(r"^[ \t]*eps[WB][ \t]*[=:].*\[", re.IGNORECASE | re.MULTILINE)


def recognise(definition: CfgFile, parameters: CfgFile | None, provider: str = "") -> Dialect:
    """Version 2 requires `gpu` and `sumWidth`, and version 1 `partialSum`. Each ignores the other's keys."""
    parameters = parameters or definition
    defined, tuned = _keys(definition), _keys(parameters)
    hinted = bool(
        tuned & _PARAMETERS_OF_VERSION_2
        or _SCHEDULE.search(parameters.text)
        or provider == "image"
        or provider.startswith("dummy-lr-")
    )
    if "gpu" not in defined:
        return 2 if hinted and "sumwidth" in defined and "partialsum" not in defined else 1
    if "partialsum" not in defined:
        return 2
    hinted_otherwise = "dropout" in tuned or provider == "cifar-cropped" or provider.startswith("dummy-cn-")
    if hinted != hinted_otherwise:
        return 2 if hinted else 1
    dialect: Dialect = 2 if "sumwidth" in defined else 1
    warn(
        f"{definition.name} has both gpu, a key of cuda-convnet2, and partialSum, a key of cuda-convnet; "
        f"it is read as a file of {CONVENTIONS[dialect].program}, unless you give --dialect={3 - dialect}"
    )
    return dialect


def _keys(file: CfgFile) -> set[str]:
    """In lower case. Parsing would repeat the file's warnings."""
    return {key.lower() for key in re.findall(r"(?:^|[\r\n])[ \t]*(\w+)[ \t]*[=:]", file.text)}
