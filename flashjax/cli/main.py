"""The entry point. Other packages add commands through the entry-point group `flashjax.commands`.

Commands import JAX only once they run, so `--help` is instant. One that takes more spellings than
the parser does has an attribute `respell`, a function that rewrites its arguments.
"""

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

import cyclopts

from flashjax.cli.bench import load as bench
from flashjax.cli.bench.kernels import kernels
from flashjax.cli.bench.tune import tune
from flashjax.cli.generate import chat, generate
from flashjax.cli.selftest import selftest
from flashjax.errors import FlashjaxError
from flashjax.utils.log import logger
from flashjax.utils.terminal import printable


def main(arguments: Sequence[str] | None = None) -> int:
    app = cyclopts.App(
        name="flashjax",
        help="The JAX engine for DeepSeek-V4.1-Flash.",
        version=lambda: metadata.version("flashjax"),
        default_parameter=cyclopts.Parameter(negative_iterable=(), negative_none=()),
    )
    benchmarks = cyclopts.App(name="bench", help="Measure speed, beside this machine's roofline.")
    for benchmark in bench.latency, bench.throughput, bench.serve, kernels:
        benchmarks.command(benchmark)
    for own in generate, chat, selftest, benchmarks, tune:
        app.command(own)
    added = {each.name: each.load() for each in metadata.entry_points(group="flashjax.commands")}
    for name, function in added.items():
        app.command(function, name=name)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments and (respell := getattr(added.get(arguments[0]), "respell", None)):
            arguments[1:] = respell(arguments[1:], app[arguments[0]].assemble_argument_collection())
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except FlashjaxError as error:
        return _fail(str(error))
    except cyclopts.CycloptsError as error:
        if isinstance(error.__cause__, FlashjaxError):  # From a dataclass's own checks.
            return _fail(str(error.__cause__))
        return _fail(f"{' '.join(str(error).split())} See --help.")
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def run() -> int:
    """The console script. It owns the process, so it may change process-wide settings."""
    # Importing and tracing make millions of objects that last, and the collector would walk them
    # over and over, the last time at exit.
    gc.set_threshold(50_000, 20, 20)
    logger.propagate = False  # Orbax configures logging, which would restyle our notices.
    sys.excepthook = lambda _, error, __: _print_traceback(error)
    try:
        return main()
    finally:
        if "triton" not in sys.modules:  # It would report its objects as leaks.
            gc.freeze()


def _print_traceback(error: BaseException) -> None:
    """A library's error may quote a checkpoint too."""
    sys.stderr.write(printable("".join(traceback.format_exception(error)), keep="\n"))


def _fail(message: str) -> int:
    print(f"flashjax: error: {printable(message)}", file=sys.stderr)
    return 2
