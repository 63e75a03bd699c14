"""GRPO with a LoRA adapter: one process samples, trains, and hands the new weights back.

    uv run --extra plot --extra train python examples/grpo.py --plot reward.png

The model has to answer "Which is larger, 7 or 12?" with one of the two, and gets a reward of 1 if
it is right. For the full checkpoint on eight GPUs, add
`--model deepseek-ai/DeepSeek-V4.1-Flash -tp 8 --temperature 1`.
"""

import argparse
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int32

import flashjax
from flashjax import LLM, Completion, SamplingParams


class Rollouts(NamedTuple):
    ids: Int32[np.ndarray, "samples tokens"]
    mask: Bool[np.ndarray, "samples tokens"]
    experts: Int32[np.ndarray, "samples tokens-1 layers top_k"]
    # For each token of a reply, its sample's advantage; elsewhere 0.
    advantages: Float32[np.ndarray, "samples tokens-1"]


def padded(samples: list[Completion], advantages: np.ndarray, length: int) -> Rollouts:
    """To one length, so that the step compiles once."""

    def pad(rows: Any, size: int, fill: int = 0) -> np.ndarray:
        rows = np.asarray(rows)
        return np.pad(
            rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1), constant_values=fill
        )

    rows = []
    for sample, advantage in zip(samples, advantages, strict=True):
        ids = sample.prompt_token_ids + sample.token_ids
        is_reply = np.arange(1, len(ids)) >= sample.prompt_tokens
        mask, experts = np.arange(length) < len(ids), pad(sample.routed_experts, length - 1, -1)
        rows.append((pad(ids, length), mask, experts, pad(advantage * is_reply, length - 1)))
    return Rollouts._make(map(np.stack, zip(*rows, strict=True)))


def train(flags: argparse.Namespace) -> list[float]:
    """Returns each step's mean reward."""
    module = flashjax.load(flags.model, tensor_parallel_size=flags.tp, kv_cache_dtype="packed")
    flashjax.add_lora(module, rngs=nnx.Rngs(flags.seed))
    # A small KV cache leaves a GPU's memory to the trainer. The base weights are shared.
    count, length = flags.prompts * flags.group_size, flags.max_model_len
    llm = LLM(
        module,
        max_model_len=length,
        max_num_seqs=count,
        num_pages=count * -(-length // 64),
        num_speculative_tokens=0,
    )
    graph, adapter, frozen = cast(Any, nnx.split(module, nnx.LoRAParam, ...))
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(flags.learning_rate))
    state = optimizer.init(adapter)

    @jax.jit
    def step(adapter: Any, state: Any, frozen: Any, batch: Rollouts) -> Any:
        def loss(adapter: Any) -> Array:
            policy = nnx.merge(graph, adapter, frozen)
            logprobs = policy.logprobs(batch.ids, batch.mask, batch.experts, flags.temperature)
            return -(batch.advantages * logprobs).sum() / len(batch.ids)

        updates, state = optimizer.update(jax.grad(loss)(adapter), state)
        return optax.apply_updates(adapter, updates), state

    rng, curve = np.random.default_rng(flags.seed), []
    for index in range(flags.steps):
        pairs = [rng.choice(21, 2, replace=False) for _ in range(flags.prompts)]
        chats = [[{"role": "user", "content": f"Which is larger, {a} or {b}?"}] for a, b in pairs]
        params = [
            SamplingParams(
                n=flags.group_size,
                temperature=flags.temperature,
                max_tokens=flags.max_tokens,
                choices=list(map(str, pair)),
                seed=int(rng.integers(2**62)),
                return_routed_experts=True,
            )
            for pair in pairs
        ]
        samples = llm.chat(chats, params, thinking=False)
        rewards = [s.text == str(pairs[i // flags.group_size].max()) for i, s in enumerate(samples)]
        groups = np.reshape(rewards, (flags.prompts, flags.group_size))
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )

        batch = padded(samples, advantages.ravel().astype(np.float32), length)
        adapter, state = step(adapter, state, frozen, batch)
        nnx.update(module, adapter)
        llm.update_weights(module)
        curve.append(float(groups.mean()))
        print(f"step {index + 1}: mean reward {curve[-1]:.3f}", flush=True)
    llm.close()
    if flags.save:
        flashjax.save_lora(module, flags.save)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="demo")
    parser.add_argument("-tp", "--tensor-parallel-size", dest="tp", type=int, default=1)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--prompts", type=int, default=16, help="in a step")
    parser.add_argument("--group-size", type=int, default=4, help="samples of each prompt")
    parser.add_argument("--temperature", type=float, default=2.5, help="the demo is very sure")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--max-tokens", type=int, default=2, help="of a reply")
    parser.add_argument("--max-model-len", type=int, default=24, help="of a prompt and its reply")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="draw the reward curve here")
    parser.add_argument("--save", metavar="FOLDER", help="write the adapter here")
    flags = parser.parse_args()
    curve = train(flags)
    if flags.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel="Step", ylabel="Mean reward", ylim=(0, 1))
        axes.plot(range(1, len(curve) + 1), curve)
        figure.savefig(flags.plot)


if __name__ == "__main__":
    main()
