"""Cases that are left to a longer run, since they take long, mostly to compile.

`*` is the only wildcard.
"""

import re

SLOW = """
test_exact_logits[pallas-cpu-*]  test_greedy*[pallas-cpu-*]
test_exact_logits[xla-cpu-odd]  test_exact_logits[xla-cpu-long]  test_greedy*[xla-cpu-*]
test_packed_cache[pallas-cpu-*]  test_packed_cache[xla-cpu-*]  test_bfloat16_*[*cpu]
test_nan_in_every_unused_*[pallas-cpu-*]  test_nan_in_every_unused_*[xla-cpu-*]
test_any_mix_gives_the_plain_logits[*]  test_logits[cpp-cpu-packed-*]
test_a_long_chunk_at_a_million_*  test_moving_state_copies_*
test_any_chunk_size[2]  test_any_chunk_size[15]  test_any_chunk_size[16]
test_selection_over_many_spans[pallas-cpu-*]  test_fp8_products_in_a_chain[cpu-*-bfloat16]
test_attention[pallas-cpu-*-bfloat16-*]  test_routed_experts[pallas-cpu-*-bfloat16-*]
test_seam[pallas-cpu-*-bfloat16]  test_experts_whose_sums_come_in_many_parts[cpu]
test_a_plan_for_each_gpu[*]  test_a_plan_that_does_not_fit_says_what_would
test_no_kernel_operand_overflows_signed_offsets[*]
test_each_task[recall]  test_each_task[weather]  test_each_task[anything_else]
test_each_task[in_json]  test_float_weights_are_packed_again
test_a_full_disk_is_recovered_from[orbax]  test_orbax_itself_restores_it_onto_a_mesh[1]
test_packed_cache[cpp-cpu-odd]  test_plain_module_rounds_like_the_packed_cache
test_requests_that_come_and_go_equal_their_solo_runs
test_drafts_after_a_hit_and_after_a_preemption_*  test_a_preempted_request_resumes_from_the_host
test_a_prefix_is_shared_within_a_run_*  test_against_the_real_server
test_an_engine_reads_in_place_until_it_is_closed[*]
test_making_and_ending_an_llm_ten_times_keeps_memory_flat[*]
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
