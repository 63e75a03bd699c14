"""How far the module's logprobs are from the engine's, on the demo's own samples.

    python -m examples.demo.agreement

The samples answer the first turns of 400 conversations of the demo's tasks that have no image.
"""

from random import Random
from typing import Any

import numpy as np

import flashjax
from examples.demo import tasks
from flashjax import LLM, Completion, SamplingParams

CONVERSATIONS = 400
PACKED, EXACT = {"kv_cache_dtype": "packed"}, {"kv_cache_dtype": "float32"}
# The engine's options, and the module's.
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "both packed": (PACKED, PACKED),
    "both packed, in bfloat16": (PACKED | {"dtype": "bfloat16"}, PACKED | {"dtype": "bfloat16"}),
    "each with its default": (PACKED, EXACT),
    "both float32": (EXACT, EXACT),
}


def gaps(module: Any, samples: list[Completion], replays: bool) -> np.ndarray:
    ids = [each.prompt_token_ids + each.token_ids for each in samples]
    routes = [each.routed_experts for each in samples] if replays else None
    found = np.asarray(module.logprobs(ids, routed_experts=routes))
    return np.abs(
        [
            own[each.prompt_tokens - 1 + index] - row[each.token_ids[index]]
            for own, each in zip(found, samples, strict=True)
            for index, row in enumerate(each.logprobs or ())
        ]
    )


def sample(llm: LLM) -> list[Completion]:
    samples: list[Completion] = []
    for seed in range(10 * CONVERSATIONS):
        chat = (rng := Random(seed)).choice(list(tasks.TASKS))(rng)
        if isinstance(chat.messages[0]["content"], str) and len(samples) < CONVERSATIONS:
            params = SamplingParams(
                seed=seed, max_tokens=80, logprobs=0, return_routed_experts=True
            )
            samples.append(llm.chat(chat.messages[:1], params, seed % 2 == 0, tools=chat.tools))
    return samples


def main() -> None:
    print(f"{'':<26}{'routes':>10}{'tokens':>8}{'mean':>10}{'worst':>10}")
    for name, (for_engine, for_module) in SETTINGS.items():
        with LLM(**for_engine, batch_bucket_ratio=8) as llm:
            samples = sample(llm)
        module = flashjax.load(**for_module)
        for replays in True, False:
            own, routes = gaps(module, samples, replays), "replayed" if replays else "own"
            print(f"{name:<26}{routes:>10}{len(own):>8}{own.mean():>10.1e}{own.max():>10.1e}")


if __name__ == "__main__":
    main()
