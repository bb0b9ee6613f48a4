"""Orders the GPU suite's tests, so that a run that is cut short has still tried every feature."""

import fnmatch
import itertools

_GRAPHS = "gpu/test_cuda.py::test_a_captured_model_trains_on_several_parts_and_batches_for_a_step"
# One test for each feature: its file under tests/, and the start of its name. The two that compile come last, since
# they would hold up a lone worker for longest.
FEATURES = {
    "whole batches": "parts/test_whole_batch.py::test_the_gradient_and_the_loss_are_the_whole_batchs",
    "buffers in parts": "parts/test_buffers_in_parts.py::test_norm_layers_that_parts_call_never_once_or_twice",
    "bitwise": "parts/test_bitwise.py::test_it_is_plain_pytorchs_gradients_added_up_by_halves",
    "recompute": "parts/test_recompute.py::test_a_loss_over_the_whole_batch",
    "FSDP2": "parts/test_fsdp.py::test_uneven_parts_a_short_batch_clipping_and_a_frozen_layer",
    "out of memory": "gpu/test_features.py::test_a_part_that_runs_out_of_memory_is_cut_again",
    "zero rows": "engine/test_tables.py::test_few_bytes_are_sent_until_a_table_becomes_dense",
    "embedding tables": "gpu/test_features.py::test_an_embedding_table_of_which_few_rows_are_read",
    "balance": "gpu/test_features.py::test_balance_moves_parts_and_changes_no_result",
    "data streams": "gpu/test_features.py::test_a_stream_that_workers_read",
    "checkpoints": "gpu/test_features.py::test_a_run_with_a_sharded_optimizer_resumes_from_a_checkpoint",
    "FSDP2 checkpoints": "checkpoint/test_fsdp_checkpoints.py::test_a_run_moves_between_sharded_and_replicated",
    "CUDA streams": "accelerator/test_streams.py::test_a_bucket_waits_for_a_slow_side_stream",
    "CUDA graphs": f"{_GRAPHS}[make_graphed_callables]",
    "a dead rank": "accelerator/test_lost_peers.py::test_after_a_peer_dies_in_batch_backward",
    "surviving": "gpu/test_features.py::test_a_job_survives_a_kill_and_takes_the_rank_back",
    "Inductor with dropout": "gpu/test_cuda.py::test_inductor_gives_the_same_dropout_masks",
    "Inductor's CUDA graphs": f"{_GRAPHS}[reduce-overhead]",
}


def tests_of_features(tests):
    """Return each feature's test among these node ids, or None for a feature that has none."""
    found = {}
    for feature, start in FEATURES.items():
        pattern = f"tests/{start.replace('[', '[[]')}*"
        found[feature] = next((test for test in tests if fnmatch.fnmatchcase(test, pattern)), None)
    return found


def ordered(tests):
    """Put the features' tests first. Then the files take turns, so that the time limit takes a little from each."""
    first, by_file = list(filter(None, tests_of_features(tests).values())), {}
    for test in sorted(tests, key=lambda test: not test.startswith(("tests/gpu/", "tests/accelerator/"))):
        if test not in first:
            by_file.setdefault(test.partition("::")[0], []).append(test)
    return first + [test for turn in itertools.zip_longest(*by_file.values()) for test in turn if test]
