"""The sampler's definition, by sorting whole rows, and a comparison with it."""

import jax
import numpy as np

from flashjax.engine.runner.token_choice import SamplingMetadata, sample_tokens
from flashjax.engine.step import NO_TOKEN
from sharding.mesh import ByVocab, PerRank

VOCAB = 1000


@jax.jit
@jax.vmap
def noise(seed, position):
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    return jax.random.gumbel(key, [VOCAB], "float32")


def plain_token(logits, gumbel, temperature, top_k, top_p, min_p):
    if not np.isfinite(logits.max()):
        return NO_TOKEN
    if temperature == 0:
        return logits.argmax()
    gaps = (logits.max() - logits) / temperature
    gaps[np.exp(-gaps) < min_p] = np.inf
    if top_k:
        gaps[gaps > np.sort(gaps)[top_k - 1]] = np.inf
    if top_p < 1:
        mass = np.exp(-np.sort(gaps).astype(float)).cumsum()
        gaps[gaps > np.sort(gaps)[np.searchsorted(mass, top_p * mass[-1])]] = np.inf
    return (gumbel - gaps).argmax()


def assert_equals_the_plain_sampler(mesh, rows):
    """With ties, masked tokens and NaN, and with none, few or most of the rows cut."""
    rng, rows = np.random.default_rng(rows), rows * mesh.data
    sample = PerRank(lambda logits, metadata: sample_tokens(mesh.parallel, logits.value, metadata))
    for share in [0, 0.03, 0.3, 0.9] * (1 + 100 // rows):
        logits = rng.normal(0, rng.choice([0.1, 3, 8], (rows, 1)), (rows, VOCAB)).astype("f4")
        logits[::3] = logits[::3].round()
        logits[rng.random(logits.shape) < rng.choice([0, 0.99], (rows, 1))] = -np.inf
        logits[rng.integers(rows), rng.integers(VOCAB)] = rng.choice([np.nan, np.inf])
        metadata = SamplingMetadata(
            position=rng.integers(2**20, size=rows, dtype="i4"),
            seed=rng.integers(2**32, size=(rows, 2), dtype="u4"),
            temperature=rng.choice([0, 0.5, 1, 4], rows).astype("f4"),
            top_k=((rng.random(rows) < share) * rng.choice([1, 2, 50, VOCAB], rows)).astype("i4"),
            top_p=np.where(rng.random(rows) < share, rng.random(rows), 1).astype("f4"),
            min_p=rng.choice([0, 0, 0.05], rows).astype("f4"),
        )
        gumbel = np.asarray(noise(metadata.seed, metadata.position))
        wanted = list(map(plain_token, logits, gumbel, *metadata[2:]))
        assert np.asarray(sample(mesh, ByVocab(logits), metadata)).tolist() == wanted
