"""The processes that the engine compiles in, when it has more cores than one NVRTC can keep busy."""

import marshal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


class Helper:
    """For one thread. Where it fails, that thread compiles for itself."""

    def __init__(self, nvrtc: str, names: list[str], texts: list[str]) -> None:
        self._first = marshal.dumps((nvrtc, names, texts))
        self._process: subprocess.Popen[bytes] | None = None
        if getattr(sys, "frozen", False):  # then the executable is someone's whole program
            return
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable or "", "-I", "-S", str(Path(__file__).with_name("nvrtc_program.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Either keeps Ctrl-C from it, after which its work would only be done again.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )

    def compile(self, name: str, text: str, flags: list[str], cubin: bool) -> tuple[bytes, bytes] | None:
        """The image and the log."""
        if not (self._process and self._process.stdin and self._process.stdout):
            return None
        first, self._first = self._first, b""
        try:
            self._process.stdin.write(first + marshal.dumps((name, text, flags, cubin)))
            self._process.stdin.flush()
            answer: tuple[bytes, bytes] | None = marshal.load(self._process.stdout)
        except (OSError, EOFError, ValueError):
            self.close()
            return None
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
