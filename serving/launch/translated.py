"""vLLM's flags that mean an option of ours in another form."""

import dataclasses
import difflib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flashjax.errors import FlashjaxError, require, require_integer, require_known
from flashjax.options import Options
from flashjax.utils.log import logger
from serving.flag_values import json_object
from serving.flags import ServeOptions

_SPECULATIVE_OPTIONS = {
    "method": "speculative_method",
    "num_speculative_tokens": "num_speculative_tokens",
    "enable_adaptive_verification": "adaptive_verification",
    "adaptive_verification": "adaptive_verification",
}
_PROFILERS = "torch", "cuda", "proton"


@dataclasses.dataclass(frozen=True, kw_only=True)
class VllmFlags:
    swa_bounded_replay: bool | None = None
    """The same as --decoder-replay bounded; its negation is exact."""

    speculative_config: str = "{}"
    """JSON with method, num_speculative_tokens and enable_adaptive_verification."""

    engram_config: str = "{}"
    """JSON: cpu_offload true is --engram host, and false is device."""

    profiler_config: str = "{}"
    """JSON: torch_profiler_dir is --profile-dir. The profiles are XLA's."""

    hf_token: str | None = None
    """For the Hugging Face Hub, in place of HF_TOKEN."""

    tokenizer: str | None = None
    """It must be the model's own."""

    tokenizer_revision: str | None = None
    """It must be --revision."""

    data_parallel_size_local: int | None = None
    """The ranks on each host, from which --nnodes follows."""

    data_parallel_start_rank: int | None = None
    """This host's first rank, from which --node-rank follows."""

    data_parallel_address: str | None = None
    """The same as --master-addr."""

    data_parallel_rpc_port: int | None = None
    """The same as --master-port."""

    headless: bool = False
    """This host takes no requests, as is so of every host but the first."""

    def options(self, given: ServeOptions) -> dict[str, Any]:
        options = dataclasses.asdict(given)
        if given.kv_cache_dtype != "float32":
            options["kv_cache_dtype"] = "packed"
        if self.swa_bounded_replay is not None:
            options["decoder_replay"] = "bounded" if self.swa_bounded_replay else "exact"
        speculative = json_object("--speculative-config", self.speculative_config)
        engram = json_object("--engram-config", self.engram_config)
        if speculative.get("model"):
            raise FlashjaxError('a separate draft model is not supported; remove "model"')
        for key in speculative.keys() & _SPECULATIVE_OPTIONS:
            name, value = _SPECULATIVE_OPTIONS[key], speculative.pop(key)
            if options[name] not in (value, getattr(Options, name)):
                logger.warning("%s in --speculative-config overrules the flag for it", key)
            options[name] = value
        if (offload := engram.pop("cpu_offload", None)) is not None:
            require(isinstance(offload, bool), "cpu_offload", offload, "true or false")
            options["engram"] = "host" if offload else "device"
        _notice_of_other_keys("--speculative-config", speculative, _SPECULATIVE_OPTIONS)
        _notice_of_other_keys("--engram-config", engram, ["cpu_offload"])
        options |= self._hosts(given)
        if self.headless and not options["node_rank"]:
            raise FlashjaxError(
                "the first host takes the requests, so it cannot be --headless; remove that, or "
                "give this host's --node-rank or --data-parallel-start-rank"
            )
        Options.from_keywords(options)
        return options

    def profile_dir(self) -> Path | None:
        config = json_object("--profiler-config", self.profiler_config)
        if not (kind := config.get("profiler")):
            return None
        require_known("profiler", [str(kind)], _PROFILERS)
        folder = config.get(
            key := "proton_profiler_dir" if kind == "proton" else "torch_profiler_dir"
        )
        require(
            isinstance(folder, str) and folder, f"{key} in --profiler-config", folder, "a folder"
        )
        return Path(str(folder))

    def check_tokenizer(self, model: str, revision: str | None) -> None:
        """Engram's tables are indexed through the tokenizer, so no other one can stand in."""
        same = self.tokenizer is None or os.path.realpath(self.tokenizer) == os.path.realpath(model)
        require(same, "--tokenizer", self.tokenizer, f"the model's own, {model!r}, or left out")
        same = self.tokenizer_revision in (None, revision or "main")
        require(same, "--tokenizer-revision", self.tokenizer_revision, "the same as --revision")

    def _hosts(self, given: ServeOptions) -> dict[str, Any]:
        ranks, local = given.data_parallel_size, self.data_parallel_size_local
        first = self.data_parallel_start_rank
        hosts = {
            "master_addr": self.data_parallel_address,
            "master_port": self.data_parallel_rpc_port,
        }
        if given.nnodes > 1:  # Then the hosts are already numbered, and --master-addr comes first.
            is_unset = given.master_addr == Options.master_addr and self.data_parallel_address
            return {"master_addr": self.data_parallel_address} if is_unset else {}
        require_integer("--data-parallel-start-rank", first, 0, optional=True)
        if local is not None or first:
            holds = local is not None and local > 0 and ranks % local == 0
            wanted = f"a divisor of -dp, {ranks}, as every host has as many ranks"
            require(holds, "--data-parallel-size-local", local, wanted)
            host, rest = divmod(first or 0, local or 1)
            wanted = f"a multiple of {local} below {ranks}"
            require(not rest and (first or 0) < ranks, "--data-parallel-start-rank", first, wanted)
            hosts |= {"nnodes": ranks // (local or 1), "node_rank": host}
        return {name: value for name, value in hosts.items() if value is not None}


def _notice_of_other_keys(flag: str, others: Collection[str], used: Collection[str]) -> None:
    """They are not refused, as vLLM has many more, and adds to them."""
    if others:
        close = [near for key in others for near in difflib.get_close_matches(key, used, 1, 0.85)]
        hint = f"; did you mean {close[0]}?" if close else ""
        logger.warning("in %s, these have no meaning here: %s%s", flag, ", ".join(others), hint)
