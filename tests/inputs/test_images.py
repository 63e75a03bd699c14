import base64
import io

import numpy as np
import pytest
from conformance import (
    CASES,
    FEW_SIZES,
    PICTURES,
    TINY,
    assert_close,
    assert_idle,
    expected,
    greedy,
    release,
)
from PIL import Image

from flashjax import FlashjaxError
from flashjax.checkpoint.config_file import read_config
from flashjax.config import RELEASE
from flashjax.inputs.images import decode_data_url, place_images, plan_grid

CASE, VISION = CASES["images"], read_config(TINY / "config.json").vision
IDS = CASE["prompt_ids_unexpanded"] + CASE["greedy_ids"]


def span_of(source):
    return place_images([759], [source], 759, VISION, 256)[1][0]


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def centre(source):
    pixels = span_of(source).pixels
    return pixels[len(pixels) // 2, pixels.shape[1] // 2].astype(int)


def test_the_full_checkpoints_resize_plans():
    for case in release("image-grids")["cases"]:
        grid = plan_grid(case["width"], case["height"], RELEASE.vision)
        size = (grid.patch_rows * 14, grid.patch_columns * 14, grid.rows, grid.columns, grid.tokens)
        names = ("resized_height", "resized_width", "n_llm_h", "n_llm_w", "tokens")
        assert size == tuple(case[name] for name in names)


def test_every_plan_fits_the_budget():
    rng = np.random.default_rng(0)
    for config in RELEASE.vision, VISION:
        for width, height in (2 ** rng.uniform(0, 17, (5000, 2))).astype(int).tolist():
            grid = plan_grid(width, height, config)
            assert min(grid) >= 1
            assert grid.tokens <= config.max_image_tokens


def test_patches_tower_and_aligner(llm):
    wanted, encoder = expected("exact/images"), llm.engine.runner.images
    ids, spans = place_images(IDS, PICTURES, 759, VISION, 256)
    assert ids == wanted["input_ids"].tolist()
    for index, span in enumerate(spans):
        name, tower = f"image.{index}", llm.engine.runner.weights.vision
        assert [span.start, *span.grid] == wanted[f"{name}.grid"].tolist()
        count = len(span.patches())
        np.testing.assert_array_equal(span.patches(), wanted[f"{name}.patches"].reshape(count, -1))
        features = tower.vision(encoder.patches(span), llm.engine.description.facts["kernels"])
        assert_close(features[:count], wanted[f"{name}.vit_out"])
        cells = np.flatnonzero(wanted["token_types"][span.start : span.end] == 1)
        assert_close(np.asarray(encoder.encode(tower, span))[cells], wanted[f"{name}.aligner_out"])


@pytest.mark.parametrize(
    ("cache", "mode", "tolerance"), [("float32", "exact", 1e-4), ("packed", "kvq", 1e-3)]
)
@pytest.mark.slow_if(cache="packed")
@pytest.mark.exhaustive_if(backend=["pallas", "triton", "xla"])
def test_logits(engine, kernels, cache, mode, tolerance):
    llm = engine(**FEW_SIZES, kernels=kernels, kv_cache_dtype=cache)
    assert_close(llm.logits(IDS, PICTURES), expected(f"{mode}/images")["logits"], tolerance)


@pytest.mark.parametrize("chunk", [1, 3, 32])
@pytest.mark.slow_if(chunk=[1, 3])
def test_spans_cross_chunks(engine, chunk):
    logits = engine(max_num_batched_tokens=chunk).logits(IDS, PICTURES)
    assert_close(logits, expected("exact/images")["logits"])


@pytest.mark.parametrize(
    "as_part",
    [
        lambda path: path,
        Image.open,
        lambda path: {"type": "image", "image": str(path)},
        lambda path: {"type": "image_url", "image_url": {"url": path.as_uri()}},
        lambda path: {
            "type": "image_url",
            "image_url": {
                "url": f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
            },
        },
    ],
    ids=["path", "Pillow", "image part", "file URL", "data URL"],
)
def test_chat(featured, as_part):
    pictures = iter(PICTURES)
    content = [
        {"type": "text", **part} if "text" in part else as_part(next(pictures))
        for part in CASE["user_content"]
    ]
    completion = featured().chat([{"role": "user", "content": content}], greedy(8), thinking=False)
    assert (completion.prompt_tokens, completion.text) == (CASE["prompt_len"], CASE["greedy_text"])


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "PNG") for mode in ("RGB", "L", "LA", "P", "RGBA")),
        *((mode, "JPEG") for mode in ("RGB", "L", "CMYK")),
        *((mode, "WEBP") for mode in ("RGB", "RGBA")),
        *((mode, "GIF") for mode in ("P", "L")),
    ],
)
@pytest.mark.parametrize("size", [(40, 30), (1, 1), (4000, 1), (1, 4000)])
def test_every_kind_and_shape_keeps_its_colour(mode, kind, size):
    picture = Image.new("RGB", size, (204, 51, 0))
    wanted = picture.convert("L" if mode.startswith("L") else "RGB").convert("RGB").getpixel((0, 0))
    pixels = span_of(saved(picture.convert(mode), kind)).pixels.reshape(-1, 3).astype(int)
    shown = pixels[(pixels != 127).any(1)]
    assert len(shown)
    assert np.abs(shown - wanted).max() <= 4


@pytest.mark.parametrize(
    "rest", [";base64,+/8=", ";BASE64,%2B%2F8%3D", ";base64,+/\n8=", ",%FB%ff"]
)
def test_each_spelling_of_a_data_url(rest):
    assert decode_data_url(f"data:image/png{rest}") == b"\xfb\xff"


def test_sixteen_bits_are_scaled_and_not_clipped():
    picture = Image.fromarray(np.full((9, 9), 0x4000, np.uint16))
    assert centre(saved(picture, "PNG")).tolist() == [64] * 3


def test_a_palette_with_transparency(recwarn):
    picture = Image.new("RGBA", (9, 9), (200, 0, 0, 100)).quantize()
    assert centre(saved(picture, "PNG")).tolist() == [233, 155, 155]
    assert not recwarn


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (20, 20), colour) for colour in ("red", "blue"))
    assert centre(saved(first, kind, save_all=True, append_images=[second])).argmax() == 0


def test_broken_exif_is_ignored():
    picture = Image.open(PICTURES[0])
    assert span_of(saved(picture, "PNG", exif=b"not EXIF")).digest == span_of(picture).digest


def test_images_past_the_end_of_the_context_are_not_read(llm):
    with pytest.raises(FlashjaxError, match="too long: it has over"):
        llm.logits([759] * 20, [*PICTURES[:1] * 19, "/absent/picture.png"])


def test_exif_rotation():
    upright, exif = Image.open(PICTURES[0]), Image.Exif()
    exif[0x0112] = 6
    lying = saved(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    assert span_of(lying).digest == span_of(upright).digest


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        (lambda: b"not a picture", r"cannot read image 1 \(in messages\[0\]\).*PNG, JPEG"),
        (lambda: PICTURES[0].read_bytes()[:900], "cannot read image 1.*truncated"),
        (lambda: "/absent/picture.png", "No such file"),
        (lambda: "data:image/png;base64,A", "cannot read"),
        (lambda: "https://localhost/picture.png", "not fetched"),
        (lambda: saved(Image.new("1", (8001, 8000)), "PNG"), "64,000,000 pixels"),
        (lambda: saved(Image.new("1", (14_000, 14_000)), "PNG"), "64,000,000 pixels"),
        (lambda: Image.new("RGB", (0, 5)), "no pixels"),
        (lambda: 7, "a path, a data URL"),
    ],
)
def test_a_bad_image_harms_no_other_request(llm, source, pattern):
    bystander = llm.stream(CASES["short"]["prompt"], greedy(24))
    text = next(bystander)
    with pytest.raises(FlashjaxError, match=pattern):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": source()}]}])
    assert text + "".join(bystander) == CASES["short"]["greedy_text"]
    assert_idle(llm)


def test_placeholders_and_images_must_pair_up(llm):
    with pytest.raises(FlashjaxError, match=r"2 image placeholders .* for 1 images"):
        llm.logits(IDS, PICTURES[:1])


@pytest.mark.slow
def test_language_model_only(engine):
    llm = engine(language_model_only=True)
    assert llm.engine.runner.images is None
    assert_close(llm.logits(CASES["short"]["input_ids"]), expected("exact/short")["logits"])
    with pytest.raises(FlashjaxError, match="language_model_only"):
        llm.logits(IDS, PICTURES)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *(("RGBA", kind, {"lossless": True, "exact": True}) for kind in ("PNG", "WEBP")),
        ("LA", "PNG", {}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        *(("P", kind, {"transparency": 0}) for kind in ("PNG", "GIF")),
        *((mode, "PNG", {"transparency": 0}) for mode in ("L", "I;16")),
    ],
)
def test_transparent_pixels_are_white(mode, kind, options):
    assert centre(saved(Image.new(mode, (9, 9)), kind, **options)).tolist() == [255] * 3


def test_a_callers_image_is_left_as_it_is():
    picture, exif = Image.new("RGB", (30, 10)), Image.Exif()
    exif[0x0112] = 6
    lying = Image.open(io.BytesIO(saved(picture, "PNG", exif=exif)))
    assert span_of(lying).digest == span_of(lying).digest
    assert lying.size == (30, 10)


@pytest.mark.parametrize("size", [(64_000_000, 1), (1, 250_001)])
def test_a_very_long_thin_image_is_refused_from_its_header(size):
    with pytest.raises(FlashjaxError, match="side over the limit of 250,000"):
        span_of(saved(Image.new("1", size), "PNG")[:100])


def test_truncation_keeps_an_image_whole_or_not_at_all(llm):
    ids, (_, last) = place_images(IDS, PICTURES, 759, VISION, 256)
    for kept, start in (len(ids) - last.start, last.start), (len(ids) - last.start - 1, last.end):
        (request,) = llm.engine.input_processor.process(
            IDS, greedy(1, truncate_prompt_tokens=kept), PICTURES
        )
        assert request.prompt_token_ids == ids[start:]
        assert [(s.start, s.digest) for s in request.images] == [(0, last.digest)] * (
            start < last.end
        )
