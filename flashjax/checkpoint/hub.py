"""Fetching a checkpoint from the Hugging Face Hub.

The library never resumes a partial file, and removes one only if its download unwinds. A shard
can be 98 GB, so this removes them too: on the way out, and those of a process that was killed.
"""

import contextlib
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import psutil
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils._xet import abort_xet_session  # It has no public counterpart.
from tqdm import tqdm

from flashjax.errors import FlashjaxError, first_line
from flashjax.utils.log import logger, progress, size_text
from sharding import multihost

_DOWNLOADS = 8  # At a time.
_PARTIAL, _THREAD = ".incomplete", "download"
_SPARE_BYTES = 2**24
_OPENING_SECONDS = 0.2
_running: set[threading.Event] = set()  # Each download's signal to stop.


class Repository:
    """A Hub repository at one revision. `Source` calls it, on the thread that loads the model."""

    def __init__(self, name: str, revision: str | None, download_dir: str | Path | None) -> None:
        self.name, self._revision = name, revision
        self._cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
        self._setting = "download_dir" if download_dir else "HF_HOME"

    def fetch_small_files(self, names: Sequence[str]) -> Path:
        """Returns the snapshot's folder, which is named after its commit."""
        with self._explaining():
            return Path(self._snapshot(self._revision, names))

    def fetch_weights(self, folder: Path, patterns: Sequence[str]) -> None:
        """Fetch from the same commit as the small files, even if the branch has moved since."""
        if all((folder / pattern).is_file() for pattern in patterns):
            return
        blobs = folder.parents[1] / "blobs"
        with self._explaining():
            try:
                no_bar = _bar_class(lambda _: None, threading.Event())
                files = self._snapshot(folder.name, patterns, dry_run=True, tqdm_class=no_bar)
            except errors.DryRunError as error:  # The Hub is out of reach.
                with contextlib.suppress(errors.LocalEntryNotFoundError):
                    self._snapshot(folder.name, patterns, local_files_only=True)
                    return
                raise (error.__cause__ or error) from None
            _remove_orphans(blobs)
            size = sum(file.file_size for file in files if file.will_download)
            if size and size + _SPARE_BYTES > (free := shutil.disk_usage(blobs).free):
                raise FlashjaxError(
                    f"{self.name} needs {size_text(size)} more on disk, but {size_text(free)} is "
                    f"free in {self._cache}; make room, or set {self._setting} to a larger disk"
                )
            if size:
                logger.info("downloading %s of %s at %s", size_text(size), self.name, folder.name)
            # The largest first, or the end would wait for it alone.
            names = [file.filename for file in sorted(files, key=lambda file: -file.file_size)]
            with progress("Downloading", size, in_bytes=True) as advance:
                self._download(folder.name, names, advance)

    def _snapshot(self, revision: str | None, patterns: Sequence[str], **more: Any) -> Any:
        patterns, more = list(patterns), more | {"cache_dir": self._cache}
        return snapshot_download(self.name, revision=revision, allow_patterns=patterns, **more)

    def _download(self, commit: str, names: list[str], advance: Callable[[int], None]) -> None:
        """Download on daemon threads, which Ctrl-C and an exit need not wait for."""
        stop, waiting = threading.Event(), iter(names)
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        bar = _bar_class(advance, stop)

        def work() -> None:
            try:
                while not stop.is_set() and (name := next(waiting, None)):
                    hf_hub_download(
                        self.name, name, revision=commit, cache_dir=self._cache, tqdm_class=bar
                    )
                ended.put(_Stopped() if stop.is_set() else None)
            except BaseException as error:
                ended.put(error)

        _running.add(stop)
        try:
            with _exiting_on_sigterm():
                for _ in range(_DOWNLOADS):
                    threading.Thread(target=work, name=_THREAD, daemon=True).start()
                for _ in range(_DOWNLOADS):
                    if error := ended.get():
                        raise error
        except BaseException:
            _abandon([stop])
            raise
        finally:
            _running.discard(stop)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except FlashjaxError:
            raise
        except Exception as error:  # HTTP, connection and disk errors have no common base.
            fix = "check the name, the connection and `hf auth login`"
            if isinstance(error, errors.RevisionNotFoundError):
                fix = f"check the revision, {self._revision!r}"
            elif constants.HF_HUB_OFFLINE:
                fix = "check the name and the revision, or unset HF_HUB_OFFLINE"
            elif any(sign in str(error) for sign in ("No space left", "quota exceeded")):
                fix = f"make room in {self._cache}, or set {self._setting} to a larger disk"
            raise FlashjaxError(
                f"{self.name} is not a folder, and fetching it from the Hub failed "
                f"({first_line(error)}); {fix}"
            ) from error


class _Stopped(Exception):
    """Unwinds a download."""


def _abandon(stops: list[threading.Event]) -> None:
    """Stop these downloads, and remove the partial files that this process has open."""
    if not stops:
        return
    for stop in stops:
        stop.set()
    abort_xet_session()  # Xet's downloads ignore what a progress bar raises.
    time.sleep(_OPENING_SECONDS)  # For a file that is just being opened.
    for file in psutil.Process().open_files():  # A download that has stalled never unwinds.
        if file.path.endswith(_PARTIAL) and Path(file.path).parent.name == "blobs":
            Path(file.path).unlink(missing_ok=True)


multihost.before_abrupt_exit.append(lambda: _abandon(list(_running)))


def _remove_orphans(blobs: Path) -> None:
    """Remove partial files that are unlocked and not growing: some file systems ignore locks."""

    def sizes() -> dict[Path, int]:
        with contextlib.suppress(FileNotFoundError):
            return {path: path.stat().st_size for path in blobs.glob(f"*{_PARTIAL}")}
        return {}

    if before := sizes():
        time.sleep(1)
        locks = blobs.parents[1] / ".locks" / blobs.parent.name
        for path, _ in before.items() & sizes().items():
            lock = filelock.FileLock(locks / f"{path.name.partition('.')[0]}.lock", timeout=0)
            with contextlib.suppress(OSError), lock:
                path.unlink()


def _bar_class(advance: Callable[[int], None], stop: threading.Event) -> Any:
    """The library reports to a tqdm bar, which is also where a download can be stopped."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if stop.is_set() and threading.current_thread().name == _THREAD:
                raise _Stopped
            advance(int(n or 0))

        def update_transfer(self, n: int) -> None:
            """Without this method, the bytes on the wire would also be reported to `update`."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return Bar


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the stack. By default it would end the process at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
