"""What an engine keeps for experts that are on the host."""

from typing import Self

from flashjax.engine.runner.host_experts.counts import ExpertCounts, counts_file
from flashjax.engine.runner.host_experts.hot import HotExperts
from flashjax.engine.runner.host_experts.streaming import ExpertStream
from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig


class HostExpertRunner:
    """Owns an engine's hot experts and its stream. The model may be abstract, to compile for."""

    def __init__(self, model: Transformer, limits: SchedulerConfig) -> None:
        self.model, self.limits, self.upload = model, limits, ExpertUploader(model)
        host, configs = model.expert_host, self.upload.configs
        sizes = {layer: config.n_routed_experts for layer, config in configs.items()}
        name = host.router_fingerprint if host else None
        counts = ExpertCounts(sizes, counts_file(name) if name else None)
        self.hot = HotExperts(self.upload, counts, limits.device_expert_share)
        self.stream = ExpertStream(self.upload)
        self.hot.fill()
        if host:
            self.hot.warm_up()

    @classmethod
    def of(cls, model: Transformer, limits: SchedulerConfig) -> Self | None:
        return cls(model, limits) if model.execution.host_backend else None

    def between_steps(self) -> None:
        self.stream.drop()
        self.hot.rebalance()

    def reset(self) -> None:
        self.stream.drop()
        self.hot.fill()

    def close(self) -> None:
        self.stream.drop()
        self.hot.count()
        self.hot.counts.save()
