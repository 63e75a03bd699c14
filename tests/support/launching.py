"""`flashjax serve` as the command runs it."""

import contextlib
import re
import shlex
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from servers import Client, wait_until

from flashjax.cli.main import main
from flashjax.options import Options
from serving.settings import ServerConfig


class Launch(NamedTuple):
    model: str
    options: Options
    settings: ServerConfig
    drain_seconds: int | None


def parsed(line):
    """What the line would start, or None if it is refused. Nothing is loaded."""
    seen = {}

    def serve(_, settings, load, drain_seconds):
        seen.update(settings=settings, drain_seconds=drain_seconds)
        load()

    def engine(model, options):
        seen.update(model=model, options=options)
        if options.node_rank:
            raise KeyboardInterrupt  # A follower never returns.
        return mock.Mock(checkpoint_folder=None)

    with (
        mock.patch("serving.http.server.serve", serve),
        mock.patch("flashjax.engine.core.Engine.from_options", engine),
        mock.patch("serving.commands.listen") as listen,
    ):
        listen().__enter__().getsockname.return_value = "127.0.0.1", 8000
        status = main(["serve", *shlex.split(line)])
    assert (status == 2) == (not seen)
    return Launch(**{"settings": None, "drain_seconds": None} | seen) if seen else None


@contextlib.contextmanager
def launched(line, log, before=""):
    """A server in its own process, as soon as it listens. `before` is Python to run first."""
    script = f"{before}\nimport sys\nfrom flashjax.cli.main import run\nsys.exit(run())"
    command = [sys.executable, "-c", script, "serve", *shlex.split(line), "--port=0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening at (\S+),", log.read_text())

        try:
            wait_until(address)
            yield process, Client(address()[1])
        finally:
            process.kill()
