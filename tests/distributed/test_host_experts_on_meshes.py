"""Experts on the host of several devices: JAX_NUM_CPU_DEVICES=8 pytest -m mesh"""

import pytest
from compiling import recording_compiles
from conformance import TINY
from host_experts import HOST_ENGINE, assert_conformance

from flashjax import LLM

pytestmark = [pytest.mark.mesh, pytest.mark.usefixtures("own_cache_folder")]
CASES = {
    "tp2": {"experts": "host", "device_expert_share": 0.3},
    "tp2-disk-xla": {"experts": "disk", "device_expert_share": 0, "kernels": "xla"},
    "tp2-all-hot": {"experts": "host", "device_expert_share": 1},
    "tp2-pallas": {"experts": "disk", "device_expert_share": 0.3, "kernels": "pallas"},
    "tp4-ep-split": {
        **{"experts": "host", "device_expert_share": 0.3, "tensor_parallel_size": 4},
        **{"enable_expert_parallel": True, "context_parallel_from": 8},
    },
    "dp2-tp2": {"experts": "disk", "device_expert_share": 0.3, "data_parallel_size": 2},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_if(name=[*CASES][1:])
def test_conformance(name):
    with LLM(TINY, **HOST_ENGINE | {"tensor_parallel_size": 2} | CASES[name]) as llm:
        assert_conformance(llm, CASES[name]["device_expert_share"])


@pytest.mark.exhaustive
def test_nothing_compiles_after_warm_up():
    with LLM(TINY, **HOST_ENGINE | CASES["tp2"], tensor_parallel_size=2, warmup=True) as llm:
        with recording_compiles() as seen:
            assert_conformance(llm, 0.3)
        assert not seen
