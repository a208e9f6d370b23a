"""The kernels as gfx942 and gfx950 machine code. See docs/emulation.md.

Triton is either interpreting or compiling for a whole process, so each test here runs others, in a pytest of their own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator.inventory import portable_kernels

ROOT = Path(__file__).parents[2]
KERNELS = "tests/kernels"
SUITE = "tests/emulator/suite"
FILES = [str(path.relative_to(ROOT)) for folder in (KERNELS, SUITE) for path in sorted((ROOT / folder).glob("test_*"))]

# What plain `pytest` runs. A new kernel adds its cheapest test here.
SELECTION = [
    f"{KERNELS}/test_attention.py::test_real_widths_on_each_chips_tiles[native-True-16]",
    f"{KERNELS}/test_attention.py::test_grouped_queries[False-8-1-128]",
    f"{KERNELS}/test_attention.py::test_ragged_prefill_on_each_chips_tiles[native]",
    f"{KERNELS}/test_attention.py::test_a_split_context_on_each_chips_tiles[native-dims0]",
    f"{KERNELS}/test_attention.py::test_absorption_and_expansion[native-70-False]",
    f"{KERNELS}/test_partials.py::test_the_merged_parts_are_one_softmax[3-3-37-dtype0]",
    f"{KERNELS}/test_balancing.py::test_each_choice_gets_a_slot_of_its_expert_and_only_real_ones_count[200-70000]",
    f"{KERNELS}/test_cache.py::test_latent_entries[sm90-1536-512-64-True]",
    f"{KERNELS}/test_cache.py::test_grouped_entries[True-5-1-48-True]",
    f"{KERNELS}/test_cache.py::test_rotation_is_a_complex_product[True]",
    f"{KERNELS}/test_moe.py::test_formats_with_some_experts_on_other_ranks[native-mxfp4]",
    f"{KERNELS}/test_moe.py::test_a_gemv_for_each_pair[int4-352-96]",
    f"{KERNELS}/test_moe.py::test_routing_with_padding_in_each_section[256-routing2]",
    f"{KERNELS}/test_gemms.py::test_ragged_last_blocks[native-fp8]",
    f"{KERNELS}/test_gemms.py::test_ragged_last_blocks[native-int4]",
    f"{KERNELS}/test_gemms.py::test_ragged_last_blocks[native-int4_g64_zp]",
    f"{KERNELS}/test_gemms.py::test_ragged_last_blocks[native-nvfp4]",
    f"{KERNELS}/test_gemms.py::test_few_tokens_with_whole_rows_in_registers[1-96]",
    f"{KERNELS}/test_gemms.py::test_residual_and_norm[7168-dtype0]",
    f"{KERNELS}/test_gemms.py::test_a_sum_is_rounded_once[shape1]",
    f"{KERNELS}/test_gemms.py::test_the_embedding_gives_zeros_for_other_ranks_ids",
    f"{KERNELS}/test_sparse.py::test_index_queries_and_keys[native-32-128-64-True-False-True]",
    f"{KERNELS}/test_sparse.py::test_scores[native-32-128-lengths0-1-64-True]",
    f"{KERNELS}/test_sparse.py::test_top_k_is_exact_and_breaks_ties_by_position[few values]",
    f"{KERNELS}/test_sparse.py::test_attention_over_lists[native-8-lengths0-1-96-False-True]",
    f"{KERNELS}/test_sparse.py::test_the_gate",
    f"{KERNELS}/test_sparse.py::test_mixing_streams[17-200-4-2-False]",
    f"{KERNELS}/test_kda.py::test_the_kernels_serve_mixed_steps_as_the_references_do[2]",
    f"{KERNELS}/test_pooled.py::test_pooling_keys_from_the_step_and_from_the_ring[True]",
    f"{KERNELS}/test_pooled.py::test_listing_the_tokens_of_chosen_blocks",
    f"{KERNELS}/test_blocks.py::test_mixing_blocks[2-True-True-600-dtype1]",
    f"{KERNELS}/test_situ.py::test_situ_from_tiny_values_to_those_at_its_bounds[fused]",
    f"{KERNELS}/test_windowed.py::test_constrained_streams[prefill-False-3-False-dtype0]",
    f"{KERNELS}/test_windowed.py::test_normalizing_latents[native]",
    f"{KERNELS}/test_windowed.py::test_pooling_from_the_step_and_from_the_ring[4-8-True-96]",
    f"{KERNELS}/test_windowed.py::test_a_ring_keeps_the_last_tokens_of_a_longer_chunk",
    f"{KERNELS}/test_windowed.py::test_attention_of_one_token_in_splits[native-listed-True]",
    f"{KERNELS}/test_windowed.py::test_index_queries[native]",
    f"{KERNELS}/test_windowed.py::test_plans_in_terms_of_entries[2-candidates1]",
    f"{KERNELS}/test_windowed.py::test_block_maxima",
    f"{KERNELS}/test_windowed.py::test_a_matrix_for_each_group[native-fp8_power_of_two-1]",
    f"{KERNELS}/test_windowed.py::test_a_gemv_for_each_group[fp8_channel-6]",
    f"{KERNELS}/test_windowed.py::test_hashing_ngrams",
    f"{KERNELS}/test_windowed.py::test_reading_rows_of_a_table[True]",
    f"{KERNELS}/test_windowed.py::test_adding_a_memory",
    f"{KERNELS}/test_peers.py::test_the_fused_norm[fp8]",
    f"{KERNELS}/test_peers.py::test_any_bits_are_gathered_from_any_view",
    f"{KERNELS}/test_peers.py::test_dispatch_with_big_and_small_rounds_on_one_inbox[fp8]",
    f"{KERNELS}/test_step.py::test_gather[4-2]",
    f"{KERNELS}/test_step.py::test_commit[4]",
    f"{KERNELS}/test_step.py::test_sampling_with_every_setting_mixed[40-331]",
    f"{SUITE}/test_large_tensors.py::test_a_page_that_lies_past_32_bit_offsets",
    f"{SUITE}/test_small_kernels.py",
    f"{SUITE}/test_planted_faults.py",
    f"{SUITE}/test_engine.py::test_a_problem_is_solved_with_the_tokens_of_the_cpu_path[bf16]",
]

pytestmark = pytest.mark.amd
each_chip = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])


def run_emulated(arch, folder, *words):
    """Fails unless the tests that `words` name all pass. Returns the kernels that they launched."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.pop("TRITON_INTERPRET", None)
    environment["EMULATE"] = arch
    launched = folder / "launched.json"
    options = ["-q", "--tb=short", "-m", "not gpu", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    command = [sys.executable, "-P", "-m", "pytest", *options, f"--launched={launched}", *words]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0, f"to repeat the failures that the output lists, run them with EMULATE={arch}"
    return set(json.loads(launched.read_text()))


@each_chip
def test_the_selection_passes_and_reaches_every_kernel(arch, tmp_path):
    missed = portable_kernels() - run_emulated(arch, tmp_path, *SELECTION)
    assert not missed, f"add tests that launch {sorted(missed)} to SELECTION"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("file", FILES)
@each_chip
def test_a_whole_file(arch, file, tmp_path):
    assert run_emulated(arch, tmp_path, file)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("wave_order", ["ascending", "descending"])
@each_chip
def test_every_kernel_with_its_waves_one_after_the_other(arch, wave_order, tmp_path):
    """Shows a missing barrier around global memory, which waves that run in step would hide."""
    tests = [test for test in SELECTION if test.startswith(KERNELS)]
    assert run_emulated(arch, tmp_path, f"--wave-order={wave_order}", *tests) >= portable_kernels()


def test_kernels_are_told_from_device_functions(tmp_path):
    jit = "@triton.jit(do_not_specialize=[])\ndef"
    (tmp_path / "shared.py").write_text(f"{jit} helper(): ...\n{jit} both(): ...\n{jit} aliased(): ...")
    (tmp_path / "new.py").write_text(
        "from gpu import shared\nfrom gpu.shared import helper as step\n"
        f"{jit} launched(unused): step(unused, shared.both, shared.aliased)\n"
        f"{jit} unused(): ...\n"
        "def host(runtime): runtime.launch(launched if runtime.amd else shared.both)"
    )
    (tmp_path / "hopper").mkdir()
    (tmp_path / "hopper" / "fast.py").write_text(f"{jit} fast(): ...")
    assert portable_kernels(tmp_path, "gpu") == {"gpu.new.launched", "gpu.new.unused", "gpu.shared.both"}
    assert "mlaserve.kernels.gpu.paged._attend_pages" in portable_kernels()
