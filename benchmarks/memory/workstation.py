"""The full checkpoint's 510 GB on one machine: the time to start, and the memory that it keeps.

    flashjax synthesize --preset release DIR
    python benchmarks/memory/workstation.py DIR [experts=disk kernels=xla ...]

The files are sparse, so this shows addressing and memory, not a disk's speed. Linux only.
"""

import json
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

PROMPT, REPLY = 512, 16


def kept_bytes(process: int | str = "self") -> int:
    """A process's memory without the page cache, which the system reclaims when it needs to."""
    sizes = re.findall(
        r"(?:RssAnon|RssShmem|VmPTE):\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()
    )
    return 1024 * sum(map(int, sizes))


def main(folder: Path, options: dict[str, Any]) -> None:
    start, peak = time.perf_counter(), [0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], kept_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    from flashjax import LLM, SamplingParams  # Importing is part of starting.

    llm = LLM(folder, **options)
    print(f"loaded after {time.perf_counter() - start:.0f} s", flush=True)
    llm.generate([[300, 301]], SamplingParams(max_tokens=1))
    print(f"first token after {time.perf_counter() - start:.0f} s", flush=True)
    params = SamplingParams(max_tokens=REPLY, ignore_eos=True, seed=0)
    (reply,) = llm.generate([list(range(300, 300 + PROMPT))], params)
    assert len(reply.token_ids) == REPLY, reply.finish_reason
    print(f"{REPLY} tokens after a prompt of {PROMPT}; at most {peak[0] / 2**30:.1f} GiB was kept")


if __name__ == "__main__":
    pairs = (argument.split("=") for argument in sys.argv[2:])
    main(Path(sys.argv[1]), {k: v if v.isalpha() else json.loads(v) for k, v in pairs})
