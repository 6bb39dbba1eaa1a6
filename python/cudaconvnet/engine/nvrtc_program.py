"""A program that compiles with NVRTC. It imports nothing of ours, so that it starts at once.

On standard input come NVRTC's path and the headers, and then each source. Each is answered with its image and
its log, or with None. All of that is marshalled.
"""

import ctypes
import marshal
import os
import sys


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _read(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    failed = nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    room = ctypes.create_string_buffer(size.value + 1)
    if failed or nvrtc[f"nvrtcGet{what}"](program, room):
        sys.exit(1)
    return room.raw


def _load(path: str) -> ctypes.CDLL:
    """NVRTC asks for its builtins by name alone, which finds them only once they are loaded."""
    folder = os.path.dirname(path)
    for name in os.listdir(folder) if folder else ():
        if "nvrtc-builtins" in name and ".alt." not in name and (".so." in name or name.endswith(".dll")):
            ctypes.CDLL(os.path.join(folder, name))
    return ctypes.CDLL(path, winmode=None if folder else 0)


def main() -> None:
    path, names, texts = marshal.load(sys.stdin.buffer)
    nvrtc, headers = _load(path), (len(names), _strings(texts), _strings(names))
    while True:
        name, text, flags, cubin = marshal.load(sys.stdin.buffer)
        program, answer = ctypes.c_void_p(), None
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), *headers)
        if nvrtc.nvrtcCompileProgram(program, len(flags), _strings(flags)) == 0:
            image, log = (_read(nvrtc, program, what) for what in ("CUBIN" if cubin else "PTX", "ProgramLog"))
            answer = image, log.rstrip(b"\0")
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        marshal.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
