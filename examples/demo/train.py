"""Train the demo model.

    python -m examples.demo.train WORK

The result is `WORK/model`. After an interruption, the same command resumes from its last save.
"""

import dataclasses
import shutil
import time
from pathlib import Path

import cyclopts
import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import flashjax
from checkpoints_convert.synthesize import write_random_checkpoint
from examples.demo.rows import RowMaker
from examples.demo.step import Stepper
from examples.demo.vocabulary import train_tokenizer
from flashjax.config import RELEASE, VisionConfig, Yarn
from flashjax.model.transformer import Transformer

DEMO = dataclasses.replace(
    RELEASE,
    hidden_size=96,
    num_hidden_layers=4,
    max_position_embeddings=16_384,
    rms_norm_eps=1e-6,
    hc_mult=2,
    hc_sinkhorn_iters=3,
    num_attention_heads=4,
    head_dim=64,
    qk_rope_head_dim=16,
    q_lora_rank=64,
    o_lora_rank=64,
    o_groups=2,
    sliding_window=12,
    rope_theta=100,
    rope_scaling=Yarn(factor=16, beta_fast=32, beta_slow=1, original_max_position_embeddings=1024),
    compress_ratios=(0, 2, 1, 1, 0),
    kv_source_layer_ids=(1, 2),
    index_source_layer_ids=(1, 2, 3),
    index_n_heads=2,
    index_head_dim=32,
    index_topk=16,
    candidate_source_layer_id=2,
    candidate_topk_blocks=12,
    candidate_block_size=2,
    moe_intermediate_size=32,
    n_routed_experts=8,
    num_experts_per_tok=2,
    engram_layer_ids=(1,),
    engram_vocab_size=3000,
    engram_n_heads=2,
    engram_head_dim=32,
    num_nextn_predict_layers=1,
    dspark_noise_token_id=2,
    dspark_target_layer_ids=(2, 3),
    dspark_markov_rank=32,
    dspark_n_routed_experts=4,
    dspark_num_experts_per_tok=2,
    vision=VisionConfig(
        num_hidden_layers=1,
        hidden_size=32,
        num_attention_heads=2,
        intermediate_size=64,
        patch_size=4,
        rope_theta=10_000,
        downsample_ratio=2,
        max_image_tokens=8,
        min_pixels=528,
    ),
)

ROWS = 8  # In a step.
DENSE_SHARE = 0.5  # Of the steps.
SAVE_EVERY = 200


def main(work: Path, /, *, steps: int = 6000, seed: int = 0) -> None:
    """Train the demo model.

    Args:
        work: A folder for the saves and the result.
        steps: How many steps to take in all.
        seed: The seed of the tokenizer, the weights and the conversations.
    """
    work = work.resolve()
    model = _untrained(work, seed)
    weights = jax.tree.leaves(model)
    stepper = Stepper(model, steps)
    state = weights, stepper.optimizer.init(weights)
    rows = grain.MapDataset.range(steps * ROWS).seed(seed).random_map(RowMaker(model))

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(work / f"saves-{steps}-{seed}", options=options) as saves:
        if done := saves.latest_step() or 0:
            state = saves.restore(done, args=ocp.args.StandardRestore(state))
        start, recent = time.perf_counter(), []
        for step in range(done + 1, steps + 1):
            batch = rows[(step - 1) * ROWS : step * ROWS]
            state, mean = stepper(state, batch, dense=step <= steps * DENSE_SHARE)
            recent.append(mean)
            if step % SAVE_EVERY == 0 or step == steps:
                saves.save(step, args=ocp.args.StandardSave(state))
                saves.wait_until_finished()
                means = zip(mean._fields, np.mean(recent, 0), strict=True)
                shown = ", ".join(f"{name} {value:.5f}" for name, value in means)
                print(f"step {step}, {time.perf_counter() - start:.0f} s: {shown}", flush=True)
                recent.clear()

    shutil.rmtree(work / "model", ignore_errors=True)
    flashjax.save(stepper.module(state[0]), work / "model")


def _untrained(work: Path, seed: int) -> Transformer:
    folder = work / f"random-{seed}"
    if not (folder / "config.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        work.mkdir(parents=True, exist_ok=True)
        train_tokenizer(seed).save(str(work / "tokenizer.json"))
        write_random_checkpoint(DEMO, folder, work / "tokenizer.json", seed)
    model = flashjax.load(folder, dequantize=True, dtype="float32", kernels="xla", engram="device")
    # Start near a plain residual network whose sublayers say little.
    for path, weight in nnx.to_flat_state(nnx.state(model)):
        name, copies = ".".join(map(str, path)), DEMO.hc_mult
        if name.endswith(".base"):
            weight[2 * copies :] = 3 * jnp.eye(copies).reshape(-1)
        elif name.endswith((".scale", "embed.weight", "wo_b.weight", "w2.weight", "attn_sink")):
            weight[...] *= 0.15
    return model


if __name__ == "__main__":
    cyclopts.run(main)
