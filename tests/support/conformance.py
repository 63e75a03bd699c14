"""The tiny checkpoint and its expected values; `data/README.md` describes them."""

import base64
import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from PIL import Image

from flashjax import SamplingParams
from flashjax.checkpoint.safetensors_format import read_header
from flashjax.engine.step import DraftTokens
from pallas_kernels.cpp.build import library_path

DATA = Path(__file__).parents[1] / "data"
TINY = DATA / "tiny"
CASES = json.loads((DATA / "expected/cases.json").read_text(encoding="utf-8"))
TEXT_CASES = ["short", "odd", "long"]
# 320 tokens of pages: the three cases fit together, and two of `long` do not.
# This is the plain engine, with every shortcut off.
SMALL_ENGINE = {
    "dtype": "float32",
    "kv_cache_dtype": "float32",
    "kernels": "cpp" if library_path().exists() and jax.default_backend() == "cpu" else "xla",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 8,
    "num_pages": 40,
    "decoder_replay": "off",
    "enable_prefix_caching": False,
    "num_speculative_tokens": 0,
    "batch_bucket_ratio": 8,  # Each bucket is a compile.
}
# The defaults, but for a choice of drafts that would depend on timing.
FEATURES = {
    "decoder_replay": "exact",
    "enable_prefix_caching": True,
    "num_speculative_tokens": 5,
    "adaptive_verification": False,
}
# The defaults, but for fewer batch buckets and, again, no choice of drafts.
DEMO_ENGINE = {
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "num_pages": 128,
    "max_model_len": 4096,
    "batch_bucket_ratio": 8,
    "adaptive_verification": False,
}
_FOLDER = tempfile.TemporaryDirectory()
PICTURES = [Path(_FOLDER.name, name) for name in ("wide.png", "tall.png")]
for _path in PICTURES:  # DeepSeek's code drops alpha, where we show an image on white.
    Image.open(DATA / "expected" / _path.name).convert("RGB").save(_path)
FEW_SIZES = {"max_num_batched_tokens": 8}  # Each case then takes steps of 8 and of 1 only.
_TYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "I32": np.int32, "U8": np.uint8}


@functools.cache
def expected(name):
    """The arrays of `expected/<name>.safetensors`."""
    return {
        key: tensor.mapped().view(_TYPES[tensor.spec.dtype]).reshape(tensor.spec.shape)
        for key, tensor in read_header(DATA / f"expected/{name}.safetensors").items()
    }


def release(name):
    return json.loads((DATA / f"release/{name}.json").read_text(encoding="utf-8"))


def prompt_of(case):
    return CASES[case]["input_ids"][: CASES[case]["prompt_len"]]


def assert_close(actual, wanted, tolerance=1e-4):
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


def greedy(max_tokens, **params):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **params)


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def as_array(logprobs):
    """Whole-vocabulary logprobs, as `logprobs=-1` gives them."""
    return np.array([[row[token] for token in range(len(row))] for row in logprobs])


def whole_case(case, prompt_length=None):
    """A prompt, and parameters under which the rest of the case follows with all its logprobs."""
    ids = CASES[case]["input_ids"]
    length = prompt_length or CASES[case]["prompt_len"]
    return ids[:length], greedy(len(ids) - length, logprobs=-1, prompt_logprobs=-1)


def assert_case(completion, case):
    """Every logprob of the prompt and the reply, and the text, are the reference's."""
    ids, length = CASES[case]["input_ids"], completion.prompt_tokens
    assert completion.token_ids == ids[length:]
    logprobs = as_array(completion.prompt_logprobs[1:] + completion.logprobs)
    assert_close(logprobs, log_softmax(expected(f"exact/{case}")["logits"][:-1]))
    if length == CASES[case]["prompt_len"]:
        assert completion.text == CASES[case]["greedy_text"]


def replying(case):
    return greedy(len(CASES[case]["greedy_ids"]), logprobs=-1)


def assert_reply(completion, case):
    """As `assert_case`, but with no prompt logprobs, which would rule out a prefix hit."""
    assert completion.token_ids == CASES[case]["greedy_ids"]
    wanted = expected(f"exact/{case}")["logits"][completion.prompt_tokens - 1 : -1]
    assert_close(as_array(completion.logprobs), log_softmax(wanted))


def assert_idle(llm):
    stats = llm.engine.stats().total
    assert stats.num_running == stats.num_waiting == 0
    assert stats.num_used_pages == stats.num_used_slots == 0


def messages_of(case):
    """In OpenAI's form, with pictures as data URLs."""

    def part(given):
        if "text" in given:
            return {"type": "text", "text": given["text"]}
        data = base64.b64encode(Path(_FOLDER.name, given["image"]).read_bytes()).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return [{"role": "user", "content": list(map(part, CASES[case]["user_content"]))}]


def poison(llm):
    """Empties the device's cache, and leaves NaN in every row of it."""
    llm.engine.reset_prefix_cache()
    runner = llm.engine.runner
    rows = runner.cache._replace(page_table=None)
    rows = jax.tree.map(lambda a: jnp.full_like(a, jnp.nan if a.dtype == "float32" else 255), rows)
    runner.cache = rows._replace(page_table=runner.cache.page_table)


def random_tokens(seed, length):
    return np.random.default_rng(seed).integers(3, 740, length).tolist()


def assert_same_reply(actual, wanted):
    """Token for token, and in every logprob. Both were asked for `logprobs=-1`."""
    assert actual.token_ids == wanted.token_ids
    assert (actual.text, actual.finish_reason) == (wanted.text, wanted.finish_reason)
    assert_close(as_array(actual.logprobs), as_array(wanted.logprobs))


def oracle(replies, right):
    """A drafter that knows each reply by its prompt's length, and errs after `right` tokens."""

    def draft(request, count):
        truth = replies[request.prompt_length][request.num_output_tokens :][:count]
        tokens, wrong = (truth + [5] * count)[:count], right(request)
        if wrong < count:
            tokens[wrong] = (tokens[wrong] + 1) % 768
        return DraftTokens(tokens, [0.9] * count)

    return draft
