"""Cases that are left to a longer run, since a compile is most of their time.

`*` is the only wildcard.
"""

import re

SLOW = """
test_exact_logits[pallas-cpu-*]  test_greedy*[pallas-cpu-*]
test_exact_logits[xla-cpu-odd]  test_exact_logits[xla-cpu-long]  test_greedy*[xla-cpu-*]
test_packed_cache[pallas-cpu-*]  test_packed_cache[xla-cpu-*]  test_bfloat16_*[*cpu]
test_nan_in_every_unused_*[pallas-cpu-*]  test_nan_in_every_unused_*[xla-cpu-*]
test_any_mix_gives_the_plain_logits[1-7]  test_any_mix_gives_the_plain_logits[2-13]
test_any_mix_gives_the_plain_logits[3-32]  test_logits[cpp-cpu-packed-*]
test_a_long_chunk_at_a_million_*  test_moving_state_copies_*
test_any_chunk_size[2]  test_any_chunk_size[15]
test_selection_over_many_spans[pallas-cpu-*-float32]
test_a_plan_for_each_gpu[gb200]  test_a_plan_for_each_gpu[mi355x]
test_an_engine_reads_in_place_until_it_is_closed[*]
test_making_and_ending_an_llm_ten_times_keeps_memory_flat[del]
"""
EXHAUSTIVE = """
test_logits[pallas-cpu-*]  test_logits[xla-cpu-*]  test_bfloat16_sublayer_by_sublayer[pallas-cpu]
test_packed_cache[pallas-cpu-odd]  test_packed_cache[pallas-cpu-long]
test_packed_cache[xla-cpu-odd]  test_packed_cache[xla-cpu-long]
test_bfloat16_sublayer_by_sublayer[xla-cpu]  test_nan_in_every_unused_*[pallas-cpu-float32]
test_every_kernel_of_a_step[b200-*]  test_every_kernel_of_a_step[mi355x-*]
test_a_step_fits_*  test_the_notebook  test_lm_eval  test_schemathesis_*
test_the_next_turn_of_a_chat_hits[with*tools]  test_an_installed_copy_*[git]
test_a_heavy_load_*  test_a_killed_command_is_resumed  test_a_pages_python[*]
"""


def is_in(tier, name):
    patterns = (re.escape(pattern).replace(r"\*", ".*") for pattern in tier.split())
    return re.fullmatch("|".join(patterns), name) is not None
