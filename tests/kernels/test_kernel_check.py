"""A GPU's kernels are checked before they are trusted. Here they are interpreted."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import jax
import pytest
from conformance import CASES, DATA, FEW_SIZES, SMALL_ENGINE, TINY, assert_close, expected

from flashjax import LLM, FlashjaxError
from flashjax.checkpoint.config_file import read_config
from flashjax.config import RELEASE
from flashjax.engine import loader
from flashjax.kernel_check import compare, startup
from flashjax.kernel_check.cases import OPERATIONS as CASE_MAKERS
from flashjax.model.transformer import ExecutionConfig
from flashjax.options import Options
from flashjax.runtime import compile_cache, device
from pallas_kernels.backend import Backend
from pallas_kernels.indexer.layout import run_scoring
from pallas_kernels.router import pallas_triton as router
from pallas_kernels.table import OPERATIONS

CONFIG, PALLAS = read_config(TINY / "config.json"), Backend("pallas", "cpu")
EXECUTION = ExecutionConfig(backend=PALLAS)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "local_folder", lambda: tmp_path)
    monkeypatch.setattr(loader, "with_checked_kernels", startup.with_checked_kernels)
    monkeypatch.setattr(compare, "_CPU_TOKENS", (2,))
    return tmp_path / "kernel-checks"


@pytest.fixture
def only_the_router(monkeypatch):
    """Interpreting the other cases takes a minute."""
    monkeypatch.setattr(compare, "OPERATIONS", {"router": CASE_MAKERS["router"]})


def break_the_router(monkeypatch):
    def route(*given, right=router.route):
        topk_ids, topk_weights = right(*given)
        return topk_ids, topk_weights[:, ::-1]

    monkeypatch.setattr(router, "route", route)


def checked(config=CONFIG, **options):
    return startup.with_checked_kernels(config, EXECUTION, Options(**options)).backend


@pytest.mark.slow
def test_a_wrong_kernel_is_caught_named_and_replaced(monkeypatch, caplog):
    break_the_router(monkeypatch)
    monkeypatch.setattr(device, "start_jax", lambda _: PALLAS)  # As auto does on a GPU.
    llm = LLM(TINY, **SMALL_ENGINE | FEW_SIZES | {"kernels": "auto"})
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "kernel for router failed its check (router, batch 2: relative error" in warning
    assert "flashjax selftest" in warning
    assert "kernels=pallas (interpreted; the reference for router)" in repr(llm)
    assert_close(llm.logits(CASES["long"]["input_ids"]), expected("exact/long")["logits"])


@pytest.mark.parametrize("replaced", [OPERATIONS[::2], OPERATIONS[1::2]], ids=["even", "odd"])
@pytest.mark.exhaustive
def test_kernels_and_references_work_together(monkeypatch, replaced):
    backend = dataclasses.replace(PALLAS, replaced=replaced)
    monkeypatch.setattr(device, "start_jax", lambda _: backend)
    monkeypatch.setattr(loader, "with_checked_kernels", lambda _, execution, __: execution)
    logits = LLM(TINY, **SMALL_ENGINE | FEW_SIZES).logits(CASES["long"]["input_ids"][:96])
    assert_close(logits, expected("exact/long")["logits"][:96])


def test_every_case_belongs_to_one_operation():
    assert list(compare._CASES) == list(OPERATIONS)
    for name in CASE_MAKERS:
        assert sum(name.startswith(starts) for starts in compare._CASES.values()) == 1


@pytest.mark.usefixtures("only_the_router")
def test_under_pallas_it_is_an_error_before_any_weight_is_read(monkeypatch):
    break_the_router(monkeypatch)
    monkeypatch.setattr(loader, "read_weights", lambda *_: pytest.fail("the work began"))
    with pytest.raises(FlashjaxError, match=r"kernel for router failed.*set kernels to auto"):
        LLM(TINY, **SMALL_ENGINE | {"kernels": "pallas", "device": jax.default_backend()})


@pytest.mark.usefixtures("only_the_router")
@pytest.mark.slow
def test_a_kernel_that_cannot_compile_is_replaced_and_the_result_is_kept(monkeypatch, folder):
    with monkeypatch.context() as patch:
        patch.setattr(router, "launch", lambda *_, **__: 1 / 0)
        assert checked().replaced == ("router",)
    assert checked().replaced == ("router",)
    assert not checked(dataclasses.replace(CONFIG, n_routed_experts=8)).replaced
    for path in folder.iterdir():
        path.write_text("{")
    assert not checked().replaced


def test_format_1_is_read(monkeypatch, folder, caplog):
    folder.mkdir()
    shutil.copy(DATA / "kernel-checks-format-1.json", startup._file_for(CONFIG, EXECUTION))
    monkeypatch.setattr(startup, "compare", lambda *_: pytest.fail("it was checked again"))
    assert checked().replaced == ("attention",)
    assert "attention, batch 2048: relative error 1.0e+00" in caplog.text


@pytest.mark.usefixtures("only_the_router")
def test_a_check_that_cannot_be_made_is_said_and_not_remembered(monkeypatch, folder, caplog):
    monkeypatch.setattr("pallas_kernels.router.reference.route", lambda *_: 1 / 0)
    assert not checked().replaced
    assert "router could not be checked (ZeroDivisionError" in caplog.text
    with pytest.raises(FlashjaxError, match="could not be checked"):
        checked(kernels="pallas")
    assert "router" not in json.loads(next(folder.iterdir()).read_text())["faults"]


@pytest.mark.usefixtures("only_the_router")
def test_a_kernel_that_breaks_the_device_ends_this_start_but_not_the_next(monkeypatch):
    def fail(*_, **__):
        patch.setattr(jax, "device_put", fail)
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    with monkeypatch.context() as patch:
        patch.setattr(router, "launch", fail)
        with pytest.raises(FlashjaxError, match=r"router left the device unusable.*start again"):
            checked()
    assert checked().replaced == ("router",)


@pytest.mark.usefixtures("only_the_router")
def test_a_kernel_that_fails_on_another_host_is_replaced_here(monkeypatch):
    hosts = SimpleNamespace(gather=lambda own: [own, {"experts": "wrong"}])
    monkeypatch.setattr(startup, "hosts_of", lambda _: hosts)
    assert checked().replaced == ("experts",)


def test_a_wrong_triton_kernel_gives_way_to_the_pallas_one_once_that_is_checked(
    monkeypatch, caplog
):
    def results(operation, config, execution):
        seen.append((operation, execution.backend.kernels_for(operation)))
        yield compare.Comparison(operation, seen[-1] != ("experts", "triton"), "wrong")

    monkeypatch.setattr(startup, "compare", results)
    seen, names = [], ("experts", "indexer")
    backend = dataclasses.replace(PALLAS, triton_for=names, mxfp8_for=("experts",))
    chosen = startup.with_checked_kernels(CONFIG, ExecutionConfig(backend=backend), Options())
    assert chosen.backend == dataclasses.replace(PALLAS, triton_for=("indexer",))
    assert ("experts", "pallas") in seen
    assert "triton kernel for experts failed its check" in caplog.text


def test_a_gpus_check_starts_with_its_ptx(monkeypatch):
    monkeypatch.setattr("pallas_kernels.pallas_triton.ptx_check.mismatches", lambda _: 7)
    monkeypatch.setattr(compare, "_judge_ptx", compare._judge_ptx.__wrapped__)
    execution = ExecutionConfig("bfloat16", True, Backend("pallas", "gpu", "h100"))
    first = next(compare.compare("experts", CONFIG, execution))
    assert (first.name, first.passed) == ("experts, inline PTX", False)
    assert first.detail.startswith("7 results differ")


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "slot"), [(2, 0), (compare._MIXED_BATCH_AT, 1)])
def test_an_indexer_that_reads_another_sequences_keys_fails(monkeypatch, tokens, slot):
    def passes():
        config = dataclasses.replace(CONFIG, index_topk=64)  # For a context of several pages.
        return next(compare.compare("indexer", config, EXECUTION)).passed

    def in_one_slot(run, queries, *rest, **named):
        return run_scoring(run, queries._replace(slot=0 * queries.slot + slot), *rest, **named)

    monkeypatch.setattr(compare, "_CPU_TOKENS", (tokens,))
    assert passes()
    monkeypatch.setattr("pallas_kernels.indexer.pallas_triton.run_scoring", in_one_slot)
    assert not passes()


@pytest.mark.gpu
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_kernel_passes_at_the_full_checkpoints_widths(operation):
    execution = ExecutionConfig("bfloat16", True, device.start_jax(Options()))
    assert [
        each for each in compare.compare(operation, RELEASE, execution) if not each.passed
    ] == []
