"""The adapter that an engine serves. Its rank and layers are fixed, as they are compiled in."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from flashjax.checkpoint.peft_format import SavedAdapter
from flashjax.errors import FlashjaxError, require
from flashjax.model import adapters
from flashjax.model.adapters import Adapter
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.utils.log import warn_once
from flashjax.utils.terminal import printable


class AdapterSummary(NamedTuple):
    facts: Mapping[str, object] = {}  # For the start-up line.
    digest: str = ""  # Of a saved adapter. With none, fingerprints are those of the base model.


NO_ADAPTER = AdapterSummary()


class ServedAdapter(NamedTuple):
    adapters: dict[str, Adapter]  # With zeros in the room for a later one.
    saved: SavedAdapter | None

    @classmethod
    def of(cls, model: Transformer, options: Options) -> Self:
        """That of `lora`, or else the module's own. The model may be abstract."""
        saved = None if options.lora is None else SavedAdapter.read(options.lora)
        if saved:
            saved.check_shapes(model)
        first = saved.adapters if saved else adapters.adapters_of(model)
        ranks = {name: len(own.a) for name, own in first.items()}
        if most := options.max_lora_rank:
            adapters.check_rank("max_lora_rank", most)
            rank = max(ranks.values(), default=0)
            require(rank <= most, "max_lora_rank", most, f"at least the adapter's rank, {rank}")
            targets = options.lora_target_modules or adapters.DEFAULT_TARGETS
            ranks = dict.fromkeys([*adapters.matching(model, targets), *ranks], most)
        return cls(fitted(model, first, ranks), saved)

    @property
    def size(self) -> int:
        """In bytes. A device's share is at most that."""
        return sum(4 * (own.a.size + own.b.size) for own in self.adapters.values())

    @property
    def summary(self) -> AdapterSummary:
        if not self.adapters:
            return NO_ADAPTER
        rank = max(len(own.a) for own in self.adapters.values())
        if self.saved is None:
            return AdapterSummary({"lora_rank": rank})
        facts = {"lora": printable(str(self.saved.folder)), "lora_rank": rank}
        return AdapterSummary(facts, self.saved.digest())


def warn_of_other_settings(module: ExecutionConfig, engine: ExecutionConfig) -> None:
    for field, option in ("packed_cache", "kv_cache_dtype"), ("dtype", "dtype"):
        if getattr(module, field) != getattr(engine, field):
            warn_once(
                f"the module and the LLM differ in {option}, so their logprobs differ by more than "
                "they need to; for RL, give load and LLM the same"
            )


def fitted(
    model: Transformer, given: Mapping[str, Adapter], ranks: Mapping[str, int]
) -> dict[str, Adapter]:
    """The given adapters, with zeros to fill these layers and ranks."""
    linears = adapters.linears_of(model)
    for name, own in given.items():
        if name not in ranks:
            fix = "name it in lora_target_modules" if ranks else "set max_lora_rank"
            raise FlashjaxError(
                f"the module has an adapter for {name}, and this LLM has no room for one there; "
                f"make the LLM from the module, or {fix}"
            )
        if len(own.a) > ranks[name]:
            raise FlashjaxError(
                f"the adapter's rank is {len(own.a)}, and this LLM has room for {ranks[name]}; "
                "make it with a higher max_lora_rank"
            )
        shapes, wanted = (own.a.shape, own.b.shape), adapters.shapes_for(linears[name], len(own.a))
        require(shapes == wanted, f"the shape of the adapter for {name}", shapes, str(wanted))
    return {
        name: given[name].padded(rank)
        if name in given
        else adapters.zero_adapter(linears[name], rank)
        for name, rank in ranks.items()
    }
