"""Which positions of a prompt each half of the model has to run.

A layer looks back one window, less one position, for everything but the compressed KV. So given
that KV, the state after `n` layers depends on the last `n * (window - 1) + 1` positions alone. The
decoder writes no compressed KV, so it can skip the rest of a prompt and change nothing. For the
same reason, a prefix whose pages are cached needs only its end run again to get its windows back.
"""

from typing import Literal, NamedTuple

from flashjax.config import ModelConfig


class ReplayPlan(NamedTuple):
    """Where a request starts in the encoder and in the decoder. It is fixed at admission."""

    start: int = 0  # The first position that the encoder runs.
    decoder_from: int = 0  # The first position that the decoder runs.
    encoder_start: int = 0  # The encoder's windows hold nothing from before this.
    decoder_start: int = 0  # The decoder's windows hold nothing from before this.
    shared: int = 0  # Pages before this position are read and not written.


class PrefixHit(NamedTuple):
    """A prefix cache hit: the positions up to which pages and windows are cached."""

    pages_end: int = 0
    windows_end: int = 0
    decoder_start: int = 0  # The cached decoder windows hold nothing from before this.


class Replay(NamedTuple):
    config: ModelConfig
    mode: Literal["exact", "bounded", "off"]

    def plan(self, length: int, exact_from: int, hit: PrefixHit) -> ReplayPlan:
        """Plan a prefill of `length` tokens, so that all windows are exact from `exact_from` on."""
        config = self.config
        start, encoder_start, decoder_start = hit.windows_end, 0, hit.decoder_start
        if (rebuild_from := hit.pages_end - self.model_reach) > start:
            start = encoder_start = decoder_start = rebuild_from
        decoder_layers = config.num_hidden_layers - config.first_decoder_layer
        decoder_from = {
            "exact": exact_from - self._reach(decoder_layers),
            "bounded": length - config.sliding_window,
            "off": 0,
        }[self.mode]
        if decoder_from > start:
            decoder_start = decoder_from
        decoder_from = max(decoder_from, start)
        return ReplayPlan(start, decoder_from, encoder_start, decoder_start, hit.pages_end)

    @property
    def window(self) -> int:
        return self.config.sliding_window

    @property
    def model_reach(self) -> int:
        """The positions that must run again to get every window back from pages alone."""
        return self._reach(self.config.num_hidden_layers)

    def _reach(self, layers: int) -> int:
        return layers * (self.config.sliding_window - 1) + 1
