"""Running a command. Exit 0 is fine, 1 is a failed check, and 2 is bad input."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from onnxseq import __version__
from onnxseq.cli import bench, export, grad, info, pack, run, serve, validate
from onnxseq.errors import CheckFailed, Error, printable
from onnxseq.files import ON_WINDOWS

COMMANDS = {
    "export": export,
    "pack": pack,
    "grad": grad,
    "run": run,
    "serve": serve,
    "validate": validate,
    "bench": bench,
    "info": info,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def dispatch(argv: Sequence[str] | None) -> int:
    parser = _Parser(
        prog="onnxseq",
        description="Variable-length sequences for ONNX, without paying for padding.",
    )
    parser.add_argument("--version", action="version", version=f"onnxseq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
    _print_any_character()
    options = parser.parse_args(argv)
    try:
        status = COMMANDS[options.command].main(options)
        sys.stdout.flush()
        return status
    except Error as error:
        failure = error
    except MemoryError:
        failure = Error("out of memory")
    except OSError as error:
        if _is_broken_pipe(error):  # Python flushes standard output again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        failure = Error(f"{error.filename}: {error.strerror}" if error.filename else error)
    print(f"onnxseq {options.command}: {failure}", file=sys.stderr)
    return 1 if isinstance(failure, CheckFailed) else 2


def _print_any_character() -> None:
    """Windows gives a pipe or a file its code page, which lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = "utf-8" if ON_WINDOWS and "PYTHONIOENCODING" not in os.environ else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def _is_broken_pipe(error: OSError) -> bool:
    """Windows calls writing to one an invalid argument."""
    is_invalid = error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (ON_WINDOWS and is_invalid)
