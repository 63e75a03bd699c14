"""Every size comes from `config.json`: random checkpoints whose sizes share nothing with `tiny`."""

import dataclasses

import numpy as np
import pytest
from conformance import PICTURES, TINY, as_array, assert_close, assert_same_reply, log_softmax

import flashjax
from checkpoints_convert.synthesize import write_random_checkpoint
from flashjax import LLM, FlashjaxError, SamplingParams
from flashjax.checkpoint.config_file import read_config
from flashjax.config import RELEASE, VisionConfig

ODD = dataclasses.replace(
    RELEASE,
    vocab_size=333,
    hidden_size=96,
    num_hidden_layers=5,
    max_position_embeddings=200,
    hc_mult=3,
    hc_sinkhorn_iters=4,
    num_attention_heads=6,
    head_dim=96,
    qk_rope_head_dim=12,
    q_lora_rank=40,
    o_lora_rank=24,
    o_groups=3,
    sliding_window=5,
    compress_ratios=(3, 3, 0, 3, 3),
    kv_source_layer_ids=(0, 3),
    index_source_layer_ids=(0, 3, 4),
    index_n_heads=5,
    index_head_dim=96,
    index_topk=4,
    candidate_source_layer_id=3,
    candidate_topk_blocks=2,
    candidate_block_size=3,
    moe_intermediate_size=160,
    n_routed_experts=5,
    n_shared_experts=2,
    num_experts_per_tok=3,
    engram_layer_ids=(4,),
    engram_max_ngram_size=3,
    engram_vocab_size=50,
    engram_n_heads=3,
    engram_head_dim=32,
    num_nextn_predict_layers=2,
    dspark_block_size=3,
    dspark_noise_token_id=9,
    dspark_target_layer_ids=(1, 4),
    dspark_markov_rank=12,
    dspark_n_routed_experts=3,
    dspark_num_experts_per_tok=2,
    vision=VisionConfig(1, 36, 3, 20, 4, 100.0, 2, 14, 200),
)
BARE = dataclasses.replace(
    ODD,
    num_hidden_layers=1,
    compress_ratios=(0,),
    kv_source_layer_ids=(),
    index_source_layer_ids=(),
    candidate_source_layer_id=None,
    engram_layer_ids=(),
    rope_scaling=None,
    num_nextn_predict_layers=0,
    dspark_target_layer_ids=(),
    vision=None,
)


@pytest.mark.slow
@pytest.mark.parametrize("config", [ODD, BARE], ids=["odd", "bare"])
@pytest.mark.parametrize("kernels", ["xla", "pallas", "triton", "auto"])
@pytest.mark.exhaustive_if(kernels=["xla", "pallas", "triton"])
def test_the_engine_equals_the_plain_module(config, kernels, tmp_path, checked_accesses):
    write_random_checkpoint(config, tmp_path)
    exact = {"dtype": "float32", "kv_cache_dtype": "float32"}
    sizes = {"max_num_batched_tokens": 7, "block_size": 6, "batch_bucket_ratio": 8}
    prompt = np.random.default_rng(0).integers(0, 333, 40).tolist()
    params = SamplingParams(max_tokens=20, seed=0, ignore_eos=True, logprobs=-1, prompt_logprobs=-1)
    with LLM(tmp_path, kernels=kernels, **sizes, **exact) as llm:
        (completion,) = llm.generate([prompt], params)
        halved = dataclasses.replace(params, prompt_logprobs=None)
        assert_same_reply(llm.generate([prompt], halved)[0], completion)
        if config.vision:
            image = llm.engine.input_processor.config.image_token_id
            logits = llm.logits([5, image, 6], PICTURES[:1])
            assert len(logits) > 5
            assert np.isfinite(logits).all()
    plain = flashjax.load(tmp_path, **exact)(prompt + completion.token_ids)
    assert 0.5 < np.std(plain) < 2
    logprobs = as_array(completion.prompt_logprobs[1:] + completion.logprobs)
    assert_close(logprobs, log_softmax(plain[:-1]))


def test_engram_sizes_follow_a_given_tokenizer(tmp_path):
    write_random_checkpoint(ODD, tmp_path, TINY / "tokenizer.json")
    config = read_config(tmp_path / "config.json")
    assert (config.vocab_size, config.engram_compressed_vocab_size) == (768, 631)
    assert config.engram_num_embeddings == (53 + 59 + 61 + 67 + 71 + 73,)
    assert flashjax.load(tmp_path).embed.stored.shape == (768, 96)


def test_synthesize_overwrites_nothing(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(FlashjaxError, match="not an empty folder"):
        write_random_checkpoint(BARE, tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_synthesize_leaves_nothing_behind_on_a_full_disk(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("checkpoints_convert.synthesize._random_pieces", fail)
    with pytest.raises(FlashjaxError, match="No space left"):
        write_random_checkpoint(BARE, tmp_path)
    assert not any(tmp_path.iterdir())
