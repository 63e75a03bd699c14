"""The tiny checkpoint and its expected values; `data/README.md` describes them."""

import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np

from flashjax.checkpoint.shards import read_header

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny"
CASES = json.loads((DATA / "expected/cases.json").read_text(encoding="utf-8"))
TEXT_CASES = ["short", "odd", "long"]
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
