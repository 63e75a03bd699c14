import contextlib
import errno
import json
import shutil
import subprocess
import sys
import tarfile
import time

import jax
import numpy as np
import pytest
from conformance import CASES, DATA, SMALL_ENGINE, TINY, assert_close, expected, release

import flashjax
from checkpoints_convert import convert as converter
from checkpoints_convert.convert import convert
from checkpoints_convert.inspect import size_table
from checkpoints_convert.reader import Checkpoint
from checkpoints_convert.synthesize import write_random_checkpoint
from checkpoints_convert.verify import verify
from flashjax import LLM, FlashjaxError
from flashjax.checkpoint.experts import map_experts
from flashjax.checkpoint.manifest import weights_of
from flashjax.checkpoint.reading import read_arrays
from flashjax.checkpoint.weights import EngramTable
from flashjax.config import RELEASE
from flashjax.model.transformer import Transformer
from pallas_kernels.cpp import library
from pallas_kernels.formats import MXFP4, QuantizedArray
from pallas_kernels.moe import routed_experts
from sharding.mesh import ONE_DEVICE

SOURCE = str(TINY)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """With chunks so small that the larger arrays have several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converter, "CHUNK_BYTES", 50_000)
        patch.setattr(converter, "TABLE_CHUNK_BYTES", 4000)
        folder = tmp_path_factory.mktemp("converted")
        convert(SOURCE, folder / ".." / folder.name, "orbax")
    return folder


def test_there_and_back_gives_the_same_files(converted, tmp_path):
    convert(str(converted), tmp_path, "hf")
    assert files(tmp_path) == files(TINY)
    assert "are the same" in verify(SOURCE, str(converted))


@pytest.mark.parametrize("engram", ["device", "host", "disk"])
@pytest.mark.slow_if(engram=["host", "disk"])
def test_a_converted_checkpoint_is_served(converted, engram):
    with LLM(converted, engram=engram, **SMALL_ENGINE) as llm:
        # Several full chunks, so that all of a step's Engram rows have been read ahead.
        assert_close(llm.logits(CASES["long"]["input_ids"]), expected("exact/long")["logits"])


@pytest.mark.slow
def test_a_converted_checkpoint_is_saved_with_its_tables_on_disk(converted, tmp_path):
    flashjax.save(flashjax.load(converted, engram="disk"), tmp_path)
    name = "layers.4.engram.embed.weight"
    saved, given = (Checkpoint(folder).tensors[name].mapped() for folder in (tmp_path, TINY))
    np.testing.assert_array_equal(saved, given)


@pytest.mark.parametrize("devices", [1, pytest.param(8, marks=pytest.mark.mesh)])
@pytest.mark.slow_if(devices=1)
def test_orbax_itself_restores_it_onto_a_mesh(converted, devices):
    import orbax.checkpoint as ocp

    mesh, module = jax.sharding.Mesh(jax.devices()[:devices], "x"), flashjax.load(TINY)
    wanted = {
        w.names[0].replace(".experts.0.", ".experts."): w.variable.get_value()
        for w in weights_of(module)
    }
    target = {
        name: jax.ShapeDtypeStruct(
            a.shape, a.dtype, sharding=jax.NamedSharding(mesh, jax.P(None if len(a) % 8 else "x"))
        )
        for name, a in wanted.items()
    }
    restored = ocp.StandardCheckpointer().restore(converted / "weights", target)
    jax.tree.map(np.testing.assert_array_equal, restored, wanted)
    assert len(restored["head.weight"].addressable_shards[0].data) == 768 // devices


def test_format_1_keeps_opening(tmp_path):
    with tarfile.open(DATA / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert json.loads((tmp_path / "orbax/flashjax.json").read_text())["format_version"] == 1
    convert(str(tmp_path / "orbax"), tmp_path / "back", "hf")
    assert files(tmp_path / "back") == files(tmp_path / "hf")
    old, same = (jax.tree.leaves(flashjax.load(tmp_path / name)) for name in ("orbax", "hf"))
    jax.tree.map(np.testing.assert_array_equal, old, same)


@pytest.mark.slow
def test_damage_is_found(converted, tmp_path):
    copy = shutil.copytree(converted, tmp_path / "copy")
    chunk = copy / "weights/layers.3.ffn.experts.w2.weight/1.0.0"
    data = bytearray(chunk.read_bytes())
    data[8192 + 5] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(FlashjaxError, match=r"byte 5 of layers\.3\.ffn\.experts\.7\.w2\.weight"):
        verify(SOURCE, str(copy))
    described = (zarray := chunk.with_name(".zarray")).read_text()
    zarray.write_text(described.replace('"C"', '"F"'))
    with pytest.raises(FlashjaxError, match="zarray has changed"):
        verify(SOURCE, str(copy))
    zarray.write_text(described)
    (copy / "tokenizer.json").write_text((TINY / "tokenizer.json").read_text() + " ")
    with pytest.raises(FlashjaxError, match=r"in tokenizer\.json"):
        verify(SOURCE, str(copy))
    chunk.write_bytes(data[:-1])
    with pytest.raises(FlashjaxError, match="missing or cut off"):
        flashjax.load(copy)
    (copy / "flashjax.json").write_text('{"format_version": 2}')
    with pytest.raises(FlashjaxError, match=r"format 2.*upgrade"):
        flashjax.load(copy)


@pytest.mark.parametrize("to", ["orbax", "hf"])
@pytest.mark.slow
def test_a_full_disk_is_recovered_from(converted, tmp_path, monkeypatch, to):
    source, before = (SOURCE if to == "orbax" else str(converted)), files(TINY)
    for room in 0, 1_000_000, 4_000_000, None:
        written = []

        def fill(amount, room=room, written=written):
            written.append(amount)
            if room is not None and sum(written) > room:
                raise OSError(errno.ENOSPC, "No space left on device")

        def full(path, pieces, write=converter.write_whole):
            write(path, pieces)
            if path.name == "config.json":  # The folder now looks complete, but for its marker.
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(converter, "progress", lambda *_, **__: contextlib.nullcontext(fill))
            patch.setattr(converter, "write_whole", full)
            with pytest.raises(FlashjaxError, match=r"No space.*same command"):
                convert(source, tmp_path, to)
        with pytest.raises(FlashjaxError, match="only partly converted"):
            flashjax.load(tmp_path)
    with pytest.raises(FlashjaxError, match="another conversion"):
        convert("demo", tmp_path, "orbax")
    convert(source, tmp_path, to)
    verify(SOURCE, str(tmp_path))
    assert files(TINY) == before


def test_what_is_refused(converted, checkpoint):
    for source, folder, to, cause in [
        (SOURCE, converted, "orbax", "not an empty folder"),
        (SOURCE, checkpoint / "x", "hf", "did you mean --to orbax"),
        (str(checkpoint), checkpoint / "x", "orbax", "inside the source"),
    ]:
        with pytest.raises(FlashjaxError, match=cause):
            convert(source, folder, to)
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"vision_config": None}))
    with pytest.raises(FlashjaxError, match="would be lost"):
        convert(str(checkpoint), checkpoint.parent / "new", "orbax")


@pytest.mark.exhaustive
def test_kills_are_recovered_from(tmp_path):
    command = [sys.executable, "-m", "flashjax", "convert", TINY, tmp_path]
    for sign in "INCOMPLETE", "start*", "weights/layers.2.*/.zarray":
        with subprocess.Popen(command) as process:
            while process.poll() is None and not any(tmp_path.glob(sign)):
                time.sleep(0.002)
            process.kill()
        assert (tmp_path / "INCOMPLETE").exists()
    subprocess.run(command, check=True)
    verify(SOURCE, str(tmp_path))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    write_random_checkpoint(RELEASE, folder := tmp_path_factory.mktemp("release"), sparse=True)
    yield Checkpoint(folder)
    shutil.rmtree(folder)


@pytest.mark.slow
def test_the_full_checkpoints_size_table(sparse):
    assert sum(path.stat().st_blocks for path in sparse.folder.iterdir()) * 512 < 10**8
    *rows, total, active = [line.split() for line in size_table(sparse.model).split("\n")[1:]]
    assert [row[-1] for row in rows] == ["259.5", "183.1", "6.9", "3.8", "21.9"]
    by_type = release("tensors")["bytes_by_dtype"]
    assert rows[3][-2] == f"{by_type['BF16'] + by_type['F32']:,}"
    assert total[1:4] == ["96,085", "763,205,315,794", "510,286,023,000"]
    assert {"7.9B", "16.1B"} < set(active)


@pytest.mark.slow
def test_the_far_ends_of_the_sparse_full_checkpoint(sparse):
    def last_bytes(name, count):
        tensor = sparse.tensors[name]
        found = np.fromfile(tensor.path, np.uint8, count, offset=tensor.end - count)
        assert found.any()
        return found

    names = [f"layers.1.engram.embed.{part}" for part in ("weight", "scale")]
    rows = EngramTable(*(sparse.tensors[name].mapped_rows() for name in names))(
        np.array([384_006_167])
    )
    for row, name in zip(rows, names, strict=True):
        np.testing.assert_array_equal(row[0], last_bytes(name, row.size))

    (stack,) = (
        w for w in weights_of(sparse.model) if w.names[0] == "layers.39.ffn.experts.0.w1.weight"
    )
    (array,) = map(np.asarray, read_arrays([stack], sparse.tensors, ONE_DEVICE, lambda _: None))
    np.testing.assert_array_equal(array[383, -1].view(np.uint8), last_bytes(stack.names[383], 2560))
    assert not array[382].any()


@pytest.mark.slow
def test_the_last_expert_of_the_sparse_full_checkpoint_is_read_in_place(sparse):
    """Only each matrix's last row has values, so one term of each matmul reaches the result."""
    model = Transformer(sparse.model.config)
    map_experts(model, sparse.tensors, touch=False)
    x = np.random.default_rng(0).standard_normal((1, 5120), np.float32)

    def last_row(name, layer):
        weight, scale = (
            sparse.tensors[f"layers.{layer}.ffn.experts.383.{name}.{p}"]
            for p in ("weight", "scale")
        )
        data, codes = (t.mapped()[-t.spec.shape[1] :] for t in (weight, scale))
        return np.asarray(MXFP4.dequantize(QuantizedArray(data.view(np.uint32), codes), np.float32))

    layer = next(n for n in range(39, 0, -1) if last_row("w2", n)[-1])  # One code in 8 is zero.
    gate, up = x[0] @ last_row("w1", layer), x[0] @ last_row("w3", layer)
    wanted = gate / (1 + np.exp(-gate)) * up * last_row("w2", layer)[-1]
    weights, gates = model.layers[layer].ffn.experts.weights, np.ones((1, 1), np.float32)
    actual = routed_experts(
        x, np.array([[383]], np.int32), gates, weights, 1e9, library.fastest(True)
    )
    assert wanted
    assert actual[0, -1] == pytest.approx(wanted, rel=1e-4)
    assert not actual[0, :-1].any()


@pytest.mark.slow
def test_orbax_does_not_restyle_the_commands_notices(tmp_path):
    command = [sys.executable, "-m", "flashjax", "convert", TINY, tmp_path / "converted"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[-1].startswith("flashjax: wrote ")
