"""`convnet doctor`: what is installed, which devices work, and what a compiled module needs."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from cudaconvnet.cli.diagnosis import installation, tree
from cudaconvnet.cli.diagnosis.findings import Finding
from cudaconvnet.cli.diagnosis.loader import REINSTALL


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="convnet doctor",
        description="Check the installation and each device, or show the libraries that FILE needs.",
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="a .pyd, .dll or .so")
    parser.add_argument(
        "--speed", action="store_true", help="also check each GPU's fast kernels, and time two nets on it"
    )
    arguments = parser.parse_args(argv)
    if arguments.file and arguments.speed:
        parser.error("--speed is for the devices, so it takes no FILE")
    findings = itertools.chain(installation.examine(), _devices(arguments.speed))
    problems = 0
    for finding in _libraries(arguments.file) if arguments.file else findings:
        print(finding, flush=True)
        problems += bool(finding.fix)
    print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
    return 1 if problems else 0


def _libraries(file: Path) -> Iterator[Finding]:
    root = tree.follow(file)
    print(*tree.draw(root), sep="\n")
    if faults := tree.faults(root):
        print()
    yield from (Finding("Library", node.complaint(), node.remedy) for node in faults)


def _devices(with_speed: bool) -> Iterator[Finding]:
    # The child must find the same package, whichever way this process did.
    script = (
        "import json, runpy, sys; sys.path[:] = json.loads(sys.argv[1]); "
        "runpy.run_module('cudaconvnet.cli.diagnosis.devices', run_name='__main__')"
    )
    command = [sys.executable, "-X", "faulthandler", "-c", script, json.dumps(sys.path)]
    command += ["--speed"] * with_speed
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as child:
            for line in child.stdout or ():
                if line.startswith(b'{"topic"'):  # libraries print too
                    yield Finding(**json.loads(line))
        if child.returncode != 0:
            errors.seek(0)
            text = f"the check died with status {child.returncode}\n{os.fsdecode(errors.read()).strip()}"
            yield Finding(
                "Engine", text, f"if a GPU was being tried, update its driver; otherwise {REINSTALL}"
            )
