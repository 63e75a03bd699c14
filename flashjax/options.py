"""The engine's options. The command's flags are made from this one dataclass."""

import dataclasses
import os
import re
import typing
from pathlib import Path
from typing import Any, Literal

from flashjax.errors import is_integer, is_number, require, require_integer, require_known
from sharding.parallel_config import ParallelConfig

RELEASE_ID = "deepseek-ai/DeepSeek-V4.1-Flash"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DEMO = "demo"
"""The name of the bundled model. A folder of that name is reached as ./demo."""
_MAY_BE_ZERO = (
    "num_speculative_tokens",
    "long_prefill_token_threshold",
    "context_parallel_from",
    "stream_experts_from",
    "node_rank",
)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | Path) and value != "" and "\0" not in str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """auto takes a GPU if one works, and warns if it does not. With gpu, that is an error."""

    revision: str | None = None
    """For a Hub id: a branch, a tag or a commit. By default, main."""

    download_dir: str | Path | None = None
    """Where a Hub id's files are kept. By default, in the Hugging Face cache."""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of activations. auto is bfloat16 on a GPU. On a CPU it is float32, which
    `activations` may round."""

    activations: Literal["auto", "full"] = "auto"
    """With auto, the cpp kernels round the inputs and the dense weights of large matmuls to 8 bits,
    and triton rounds the inputs on a GPU with block-scaled instructions. full rounds nothing. A
    dtype or kv_cache_dtype of float32 implies it."""

    kv_cache_dtype: Literal["packed", "float32"] = "packed"
    """packed is the FP8 and FP4 KV cache that the model was trained with; float32 is exact."""

    kernels: Literal["auto", "pallas", "triton", "xla", "cpp"] = "auto"
    """On a GPU, auto chooses pallas or triton for each operation, and replaces a kernel that fails
    its check. triton is native Triton where there is such a kernel, and pallas elsewhere. On a CPU,
    auto is cpp if that is built, and pallas and triton are interpreted."""

    engram: Literal["auto", "device", "host", "disk"] = "auto"
    """Where the Engram tables are kept. auto is the first of the others that fits, but not device
    unless the experts are loaded there, and disk if the experts are on disk."""

    experts: Literal["auto", "device", "host", "disk"] = "auto"
    """Where the routed experts are kept. auto is the first of the others that fits. With host or
    disk, the host's C++ kernels run them from the checkpoint's files."""

    device_expert_share: float | None = None
    """With host or disk, the share of the experts that the device also holds, from 0 to 1. They
    are the most used. By default, as many as fit beside the KV cache."""

    stream_experts_from: int | None = None
    """With host or disk, the smallest step, once padded, whose experts are streamed through the
    device; 0 for never. It counts all the ranks' tokens. By default it is worked out from rates
    that are measured at start-up."""

    max_model_len: int | None = None
    """The most tokens in a prompt and its reply. By default, the model's or KV cache's limit."""

    max_num_seqs: int | None = None
    """The most requests that run at once. By default, 256 on a GPU that holds the experts, and
    otherwise 32."""

    max_num_batched_tokens: int | None = None
    """The most tokens in one step. By default, 4096 on a GPU and 512 on a CPU."""

    async_scheduling: bool = True
    """Schedule and launch each step before the tokens of the one before it are read."""

    long_prefill_token_threshold: int = 0
    """For chunked prefill: the most tokens of one prompt in one step; 0 for no limit."""

    block_size: int | None = None
    """Tokens in a page of the KV cache. By default 64, rounded up to whole compressor groups."""

    num_pages: int | None = None
    """KV cache pages. By default they fill a GPU's share. A CPU gets 256 MB or one context, as does
    a GPU whose experts are on the host."""

    kv_cache_memory_bytes: int | None = None
    """In place of num_pages: the bytes of KV cache pages on each device."""

    gpu_memory_utilization: float | None = None
    """The share of a GPU's memory to use. By default 0.9, and at most 0.93, unless JAX's own
    variable sets it."""

    decoder_replay: Literal["exact", "bounded", "off"] = "exact"
    """exact runs the decoder on only as much of a prompt as can matter. bounded runs it on one
    window, as vLLM does, and changes the answer."""

    enable_prefix_caching: bool = True
    """Reuse the KV cache of the prefix that a request shares with earlier ones."""

    kv_offloading_size: float = 0
    """GiB of host memory for KV cache offloading, which keeps prefixes that the device evicts."""

    kv_offloading_dir: str | Path | None = None
    """A folder for KV cache offloading. It comes after host memory, and survives a restart."""

    kv_offloading_dir_size: float = 64
    """The most GiB in that folder."""

    num_speculative_tokens: int | None = None
    """Draft tokens per step of speculative decoding; 0 for none. By default, the method's most."""

    speculative_method: Literal["dspark", "ngram"] = "dspark"
    """dspark is the checkpoint's own drafter, if it has one. ngram is prompt lookup."""

    adaptive_verification: bool = True
    """Verify only the draft tokens that are likely to pay for their time."""

    lora: str | Path | None = None
    """The folder of a LoRA adapter in PEFT's layout, which every request then uses."""

    max_lora_rank: int | None = None
    """Leave room for an adapter of up to this rank, which `update_weights` brings later."""

    lora_target_modules: tuple[str, ...] | None = None
    """The layers in which `max_lora_rank` leaves room, by the ends of their names. By default, the
    attention projections and the shared expert."""

    tensor_parallel_size: int = 1
    """Devices that share each request: heads, expert width and the vocabulary are split."""

    data_parallel_size: int = 1
    """Ranks, each with its own requests and KV cache. They share the experts."""

    enable_expert_parallel: bool = False
    """Give each device whole experts, and not a slice of every expert."""

    context_parallel_from: int | None = None
    """The smallest step, once padded, whose tokens are split over a rank's devices, and sent to
    other ranks' experts by all-to-all; 0 for never. Splitting needs a whole copy of attention's
    weights on each device. By default 256 if there is room for that, and 1024 for the
    all-to-all."""

    mm_encoder_tp_mode: Literal["data", "weights"] = "data"
    """The vision tower takes an image on each device. weights is accepted, and does the same."""

    nnodes: int = 1
    """Hosts. Run the same command on each; the first takes the requests."""

    node_rank: int = 0
    """This host's number."""

    master_addr: str = "127.0.0.1"
    """The first host's address."""

    master_port: int = 29501
    """A free port there."""

    distributed_timeout_seconds: int = 3600
    """How long a host waits for the others to start."""

    language_model_only: bool = False
    """Leave the vision tower unloaded, and refuse images."""

    warmup: bool = False
    """Compile every batch bucket at start-up instead of on first use."""

    batch_bucket_ratio: Literal[2, 4, 8, 16] = 2
    """With 2, a step of 64 tokens or more is padded by at most a third. With more, steps are padded
    to powers of it, which compiles less."""

    fuse_layers: bool | None = None
    """Compile the encoder and the decoder as one executable each, but for the largest prefill
    steps. With the experts on the host, it is what lies between two layers' experts, in the
    smallest steps. By default, only on a GPU or with the experts on the host."""

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(type(self)).items():
            value = getattr(self, name)
            if typing.get_origin(kind) is Literal:
                choices = typing.get_args(kind)
                holds = (isinstance(value, str) or is_integer(value)) and value in choices
                require(holds, name, value, f"one of {', '.join(map(str, choices))}")
            elif kind in (bool, bool | None):
                require(isinstance(value, kind), name, value, "True or False")
            elif kind in (int, int | None):
                require_integer(name, value, 0 if name in _MAY_BE_ZERO else 1, kind is not int)
            if is_integer(value):  # NumPy's would overflow, and lack some of int's methods.
                object.__setattr__(self, name, int(value))
        holds = self.revision is None or (isinstance(self.revision, str) and self.revision != "")
        require(holds, "revision", self.revision, "a branch, a tag or a commit")
        holds = self.download_dir is None or _is_path(self.download_dir)
        require(holds, "download_dir", self.download_dir, "a folder's path")
        require(self.node_rank < self.nnodes, "node_rank", self.node_rank, "below nnodes")
        require(self.master_port < 2**16, "master_port", self.master_port, "below 65536")
        require(isinstance(self.master_addr, str), "master_addr", self.master_addr, "an address")
        size = self.layout.size
        require(size % self.nnodes == 0, "nnodes", self.nnodes, f"a divisor of tp * dp, {size}")
        share = self.gpu_memory_utilization
        holds = share is None or (is_number(share) and 0 < share <= 1)
        require(holds, "gpu_memory_utilization", share, "above 0 and at most 1")
        self._check_experts()
        self._check_offloading()
        self._check_lora()

    def _check_lora(self) -> None:
        is_path = isinstance(self.lora, str | os.PathLike) and self.lora != ""
        require(self.lora is None or is_path, "lora", self.lora, "an adapter's folder")
        if (targets := self.lora_target_modules) is not None:
            is_list = isinstance(targets, list | tuple) and targets
            holds = is_list and all(isinstance(name, str) for name in targets)
            require(holds, "lora_target_modules", targets, "a list of module names")
            require(self.max_lora_rank, "max_lora_rank", None, "set, for lora_target_modules")
            object.__setattr__(self, "lora_target_modules", tuple(targets))

    def _check_experts(self) -> None:
        share = self.device_expert_share
        holds = share is None or (is_number(share) and 0 <= share <= 1)
        require(holds, "device_expert_share", share, "from 0 to 1")
        for name in "device_expert_share", "stream_experts_from":
            holds = getattr(self, name) is None or self.experts != "device"
            require(holds, name, getattr(self, name), 'left unset, as experts is "device"')

    def _check_offloading(self) -> None:
        size, cap = self.kv_offloading_size, self.kv_offloading_dir_size
        folder = self.kv_offloading_dir
        require(is_number(size) and size >= 0, "kv_offloading_size", size, "0 or more GiB")
        require(is_number(cap) and cap > 0, "kv_offloading_dir_size", cap, "above 0 GiB")
        require(folder is None or _is_path(folder), "kv_offloading_dir", folder, "a folder's path")
        holds = self.enable_prefix_caching or not (size or folder)
        require(holds, "enable_prefix_caching", False, "True for KV cache offloading")

    @property
    def layout(self) -> ParallelConfig:
        return ParallelConfig(
            self.data_parallel_size, self.tensor_parallel_size, self.enable_expert_parallel
        )

    @property
    def a_rank_spans_hosts(self) -> bool:
        return self.layout.size // self.nnodes % self.tensor_parallel_size != 0

    @property
    def wants_drafter(self) -> bool:
        return self.speculative_method == "dspark" and self.num_speculative_tokens != 0

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        require_known("option", keywords, [field.name for field in dataclasses.fields(cls)])
        return cls(**keywords)
