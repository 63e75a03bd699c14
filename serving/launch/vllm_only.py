"""The flags of `vllm serve` 0.36 that are not flags of ours, and what becomes of each.

In these tables `name` is a switch, `name=` takes a value, and `name+` takes several. After the sign
come the values, or in braces the JSON keys, that ask for nothing that flashjax lacks. A key that
starts with ! does so only when it is false.
"""

import re
from typing import Literal, NamedTuple

from flashjax.errors import FlashjaxError
from serving.flag_values import json_object

type Arity = Literal["switch", "one", "several"]
type Value = bool | list[str]

ALIASES = {
    "--num-gpu-blocks-override": "--num-pages",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--spec-method": "--speculative-method",
    "--spec-tokens": "--num-speculative-tokens",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-asc": "--api-server-count",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
}

_ALWAYS_ON = "enable-chunked-prefill enable-request-id-headers enable-server-load-tracking"

# These tune vLLM's insides, or concern other models. Neither answers nor security depend on them.
_IGNORED = """
    tokenizer-mode= tool-call-parser= reasoning-parser= enable-auto-tool-choice trust-remote-code
    enable-tokenizer-info-endpoint enable-prompt-tokens-details chat-template-content-format=
    code-revision= config-format= model-impl= renderer-num-workers= use-fp64-gumbel
    allow-deprecated-quantization fail-on-environ-validation

    enforce-eager compilation-config= optimization-level= performance-mode= additional-config=
    cudagraph-capture-sizes+ max-cudagraph-capture-size= attention-backend= attention-config=
    kernel-config= moe-backend= linear-backend= sparse-indexer-topk-backend= ir-op-priority=
    enable-flashinfer-autotune monokernel gdn-prefill-backend= kda-prefill-backend=
    kda-decode-backend= watchdog-config=

    safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
    model-loader-extra-config= ignore-patterns+ use-tqdm-on-load release-weight-page-cache
    pt-load-map-location= shuffle-safetensors-files max-parallel-loading-workers=
    enable-ep-weight-filter

    distributed-executor-backend= cpu-distributed-timeout-seconds= numa-bind numa-bind-nodes+
    numa-bind-cpus+ decode-context-parallel-size= dcp-comm-backend= dcp-q-replicate
    dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= data-parallel-backend=
    data-parallel-coordinator-startup-timeout-seconds= enable-hc-sp enable-batch-sharded-sampling
    all2all-backend= all2all-timeout-seconds= enable-dbo ubatch-size= dbo-schedule=
    dbo-decode-token-threshold= dbo-prefill-token-threshold= dp-sync-interval=
    disable-nccl-for-dp-synchronization enable-shm-tensor-arena enable-eplb eplb-config=
    expert-placement-strategy= ray-workers-use-nsight disable-custom-all-reduce api-server-count=
    enable-cumem-allocator enable-nccl-comm-suspend headless-client-handshake-address=
    data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
    dp-supervisor-probe-failure-threshold=

    enable-extensible-kv-cache prefix-caching-hash-algo= prefix-cache-retention-interval=
    prefix-match-unit= kv-sharing-fast-prefill kv-offloading-backend= swap-space=
    disable-hybrid-kv-cache-manager offload-backend= cpu-offload-gb= cpu-offload-params+
    offload-group-size= offload-num-in-group= offload-prefetch-step= offload-params+

    max-num-scheduled-tokens= max-num-active-seqs= max-num-inflight-kv-loads=
    max-async-kv-loads-per-step= long-prefill-token-threshold-adaptive
    pp-microbatch-min-tokens= disable-chunked-mm-input encoder-cache-size= watermark=
    scheduler-reserve-full-isl prefill-schedule-interval= enable-prefill-hold
    prefill-hold-ttft-weight= prefill-hold-max-wait= cache-aware-admission-window=
    cache-aware-admission-threshold= async-scheduling-depth= stream-interval=
    sse-keep-alive-interval=

    mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= mm-tensor-ipc=
    mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-attn-backend=
    mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize skip-mm-profiling
    interleave-mm-strings video-pruning-rate= video-pruning-method=

    mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-philox-rounds=
    enable-mamba-cache-stochastic-rounding mamba-cache-dtype= mamba-ssm-cache-dtype=
    mamba-block-size= enable-mamba-shared-prefix-checkpoint replayssm-buffer-len= use-replayssm
    cohere-is-reasoning-model cohere-format= enable-flash-late-interaction

    max-loras= max-cpu-loras= max-expert-lora-rank= lora-dtype= lora-split-k-reduction=
    fully-sharded-loras specialize-active-lora enable-tower-connector-lora max-lora-cls-labels=
    enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras

    max-log-len= enable-log-deltas log-error-stack aggregate-engine-logging
    show-hidden-metrics-for-version= collect-detailed-traces+ per-request-spec-decode-metrics=
    kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics
    enable-layerwise-nvtx-tracing enable-mfu-metrics enable-logging-iteration-details
    jit-monitor-mode= jit-monitor-verbose enable-per-request-metrics fingerprint-mode=
    fingerprint-value= enable-offline-docs endpoint-plugin-stop-timeout=
"""

_REFUSED = {
    "there is no pipeline parallelism; use -tp or -dp, with --nnodes for several hosts": (
        "pipeline-parallel-size=1"
    ),
    "context parallelism uses the devices of -tp; raise that instead": (
        "prefill-context-parallel-size=1"
    ),
    "one server has all the ranks, and their number is fixed; for replicas, start several": """
        data-parallel-rank= data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb enable-elastic-ep elastic-ep-max-dp-size=
        enable-fault-tolerance fault-tolerance-config={} model-share-config={}
    """,
    "name the devices in CUDA_VISIBLE_DEVICES": "device-ids=",
    "the weights are read from safetensors files; for random ones, use `flashjax synthesize`": """
        load-format=auto,hf,safetensors,fastsafetensors,instanttensor,runai_streamer
    """,
    "the model runs as its own config.json and weights say; change a copy of those instead": """
        hf-overrides={} hf-config-path= model-class-overrides={} quantization=fp8,deepseek_v4_fp8
        quantization-config={} disable-sliding-window kv-cache-dtype-skip-layers+
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap
    """,
    "the model takes text and images, and writes text": """
        runner=auto,generate convert=auto,none pooler-config={} diffusion-config={}
        enable-prompt-embeds enable-mm-embeds mm-encoder-only skip-tokenizer-init tokens-only
        enable-prompt-token-ids mm-tensor-refs-config={}
    """,
    "images are read only as the model was trained": """
        mm-processor-kwargs={} media-io-kwargs={video,audio} trust-request-mm-kwargs
    """,
    "local files are never read; send images as data URLs": "allowed-local-media-path=",
    "the model's own chat template is the only one": """
        chat-template= trust-request-chat-template response-role=assistant reasoning-config={}
        reasoning-effort-map={} exclude-tools-when-tool-choice-none tool-strict-level=auto
        anthropic-disabled-thinking-effort=auto
    """,
    "this way of sampling is not implemented": """
        logprobs-mode=raw_logprobs masked-token-ids+ watermark-config={} enable-trace-replay
        return-sampling-mask
        structured-outputs-config={backend,reasoning_parser,!enable_in_reasoning}
    """,
    "routed experts are returned by the Python API alone": """
        enable-return-routed-experts aux-output-config={}
    """,
    "the drafter is the checkpoint's own": "spec-model=",
    "a server has one adapter for every request; name it with --lora": """
        enable-lora lora-modules+ default-mm-loras={}
    """,
    "the server runs no plug-ins": """
        middleware= logits-processors+ io-processor-plugin= tool-parser-plugin= tool-server=
        reasoning-parser-plugin= scheduler-cls= worker-cls=auto worker-extension-cls=
    """,
    "the server has no such routes or events": """
        grpc grpc-port= enable-scale-out enable-sleep-mode sleep-mode-backend=
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names+ checkpoint-prepare-on-startup
        weight-transfer-config={} kv-events-config={!enable_kv_cache_events}
        ec-events-config={} ec-transfer-config={} ec-manager-config={}
    """,
    "prompts and replies are never logged": "enable-log-outputs",
    "a certificate is read once; restart the server to renew it": "enable-ssl-refresh",
    "this limit cannot be set; set it in a proxy": """
        h11-max-incomplete-event-size= h11-max-header-count= max-tokenize-tokens=
    """,
}


class VllmOnlyFlag(NamedTuple):
    name: str
    arity: Arity
    harmless: str
    refusal: str | None = None  # None if it is ignored, whatever its value.
    is_always_on: bool = False

    def needs_notice(self, value: Value) -> bool:
        """Raises if it asks for what flashjax does not do."""
        if self.refusal and not self._is_harmless(value):
            shown = f" {value[0][:80]}" if self.harmless and isinstance(value, list) else ""
            raise FlashjaxError(f"{self.name}{shown} is not supported: {self.refusal}")
        return not (self.is_always_on and value)

    def _is_harmless(self, value: Value) -> bool:
        if isinstance(value, bool) or not any(value):
            return value is not True
        allowed = set(self.harmless.strip("{}").split(","))
        if self.harmless.startswith("{"):
            items = json_object(self.name, value[0]).items()
            return all(key in allowed or (f"!{key}" in allowed and not on) for key, on in items)
        return set(value) <= allowed


def _read(table: str, refusal: str | None = None, is_always_on: bool = False) -> list[VllmOnlyFlag]:
    arities: dict[str, Arity] = {"": "switch", "=": "one", "+": "several"}
    return [
        VllmOnlyFlag(f"--{name}", arities[sign], harmless, refusal, is_always_on)
        for name, sign, harmless in re.findall(r"([\w-]+)([=+]?)(\S*)", table)
    ]


FLAGS = {
    flag.name: flag
    for flag in (
        *_read(_IGNORED),
        *_read(_ALWAYS_ON, is_always_on=True),
        *(flag for reason, table in _REFUSED.items() for flag in _read(table, reason)),
    )
}
