"""The `gpukmeans` command. NumPy, Polars and scikit-learn load only after the arguments are validated."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from gpukmeans.cli.arguments import parse_arguments
from gpukmeans.cli.outputs import check_outputs


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_diagnostic("warning", str(message))
            check_outputs(args)
            if argv is None:
                gc.set_threshold(200_000)  # imports allocate many objects and leave little garbage
            import_module(f"gpukmeans.cli.{args.command.replace('-', '_')}").run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _print_diagnostic("error", "interrupted")
        return 130
    except Exception as error:
        if os.environ.get("GPUKMEANS_DEBUG"):
            raise
        if isinstance(error, OSError) and "Broken pipe" in str(error):  # for example, `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        _print_diagnostic("error", _format_error(error))
        return 1
    finally:
        if argv is None:
            gc.freeze()  # skips the garbage collection at exit
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    if isinstance(error, ValueError | OSError | ImportError | RuntimeError):
        return str(error)
    return f"{type(error).__name__}: {error} (GPUKMEANS_DEBUG=1 prints the traceback)"


def _print_diagnostic(severity: str, message: str) -> None:
    print(f"gpukmeans: {severity}: {' '.join(message.split())}", file=sys.stderr)
