"""Breaks a copy of the source on purpose, one fault at a time, and checks that the tests notice each.

python scripts/mutate.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SKLEARN, INPUTS, ERRORS = (f"core/test_{name}.py" for name in ("against_sklearn", "inputs", "errors"))
SETUPS, ROWS, LATE, RECORDING = (
    f"distributed/test_{name}.py" for name in ("loader_setups", "rows_and_samples", "late_evaluator", "recording")
)
SAMPLING = "distributed/sampling/"
# The fault, its file, the right and the wrong code, and the tests that should catch it.
FAULTS = [
    ("> at the threshold", "inputs/thresholds.py", "scores >= threshold", "scores > threshold", INPUTS),
    ("a tie counts as a win", "metrics/auroc.py", "(table, table.fp) +", "(table, table.fp_above) +", SKLEARN),
    ("ties missed across classes", "states/cpu_store/counting.py", '[tied_in_row], "right")', '[tied_in_row], "left")', SKLEARN),
    ("a range forgets the higher ones", "states/cpu_store/counting.py", "+= in_higher_ranges[index]", "+= 0", SKLEARN),
    ("top-k ties go to the lower class", "states/counts.py", "(classes > target[", "(classes < target[", SKLEARN),
    ("positives stay among negatives", "states/cpu_store/blocks.py", "flat[cells] = np.nan", "pass", SKLEARN),
    ("ignored cells are ranked", "states/cpu_store/blocks.py", "negatives[~batch.valid.T] = np.nan", "pass", SKLEARN),
    ("weighted average is plain", "metrics/averaging.py", 'average == "weighted"', "False", SKLEARN),
    ("ignored class is averaged", "inputs/tasks/base.py", "0 <= ignore_index <", "0 < ignore_index <", INPUTS),
    ("saturated softmax", "inputs/tasks/multiclass.py", "if len(confident):", "if False:", INPUTS),
    ("early batches stay probabilities", "states/cpu_store/store.py", "if block.score_type != score_type", "if False", INPUTS),
    ("no tolerance above 1", "inputs/checks.py", "TOLERANCE = 1e-4", "TOLERANCE = 0", INPUTS),
    ("label C of C classes passes", "inputs/checks.py", "return highest < min(", "return highest <= min(", ERRORS),
    ("ties missed on a device", "states/device_store/counting.py", "(False, True), strict", "(False, False), strict", SKLEARN),
    ("a device ranks ignored cells", "states/device_store/tiles.py", "is_negative &= valid", "pass", SKLEARN),
    ("scores outside the table are lost", "states/cpu_store/binned_scores.py", "self._wait(NEGATIVES, self._counter.add(block))", "self._counter.add(block)", "core/test_histograms.py"),
    ("each loader has its own limit", "states/memory_budget.py", "sum(sizes.values()) - max_bytes", "max(sizes.values()) - max_bytes", "core/test_memory_limit.py"),
    ("a reset keeps the invalid values", "pipeline.py", "self._invalid = InvalidValueCounts()", 'self._invalid = vars(self).get("_invalid", InvalidValueCounts())', ERRORS),
    ("a reset keeps the counts", "pipeline.py", "Accumulator | None = None", 'Accumulator | None = vars(self).get("_accumulator")', "core/test_stateful.py"),
    ("compute changes the state", "states/cpu_store/store.py", "list(self._blocks)", "self._blocks", "core/test_stateful.py"),
    ("held batches are not copied", "states/accumulator.py", "append(batch.on_device_or_host(Batch.copy))", "append(batch)", "core/test_contract.py"),
    ("counts are not summed over ranks", "distributed/sync.py", "sums[index] = total", "_ = total", "core/test_stateful.py"),
    ("a repeated id counts twice", "distributed/repeated_ids.py", "np.split(is_first[num_counted:]", "np.split(is_first[num_counted:] | True", "core/test_stateful.py"),
    ("ranks may disagree", "distributed/summary.py", "if values.get(name) !=", "if False and values.get(name) !=", "core/test_sync.py"),
    ("the padding counts", "pipeline.py", "whole.keep_samples(keep) if len(keep) else None", "whole", SETUPS),
    ("only stacked samples are looked up", "batches/sample_lookup.py", "    elif field.size > 1 and", "    if True:\n        return\n    elif field.size > 1 and", ROWS),
    ("masked tokens hide a sample", "batches/sample_lookup.py", "is_text = rows.ndim == 2", "is_text = False", ROWS),
    ("labels show no order", SAMPLING + "sample_positions.py", "_MAX_CHANCE = 1e-3", "_MAX_CHANCE = -1", ROWS),
    ("no rank confirms another's padding", SAMPLING + "padding_check.py", "own.dropped_hash in other.first_hashes", "False", ROWS),
    ("predictions are not compared", SAMPLING + "padding_check.py", "ROWS_MOVED if is_significant", "ROWS_MOVED if False", ROWS),
    ("only the padded batch shows a mask", SAMPLING + "padding.py", "had_other_rows = (counts.flattened or counts.missing_rows)", "had_other_rows = False", ROWS),
    ("batches are not hashed", SAMPLING + "padding.py", "if self._needs_hashes else None", "if False else None", SETUPS),
    ("workers are not compared", SAMPLING + "padding.py", "if self._plan.stream_workers > 1", "if False", ROWS),
    ("gathered outputs go unseen", SAMPLING + "overlap.py", "if len(hashes) < max(len(records), 2)", "if True", "distributed/test_trainer_on_ranks.py"),
    ("the padding is left to a sync that cannot drop it", SAMPLING + "padding.py", "drawn.padding_is_guess and can_drop()", "drawn.padding_is_guess", "distributed/test_indices_as_ids.py"),
    ("a sampler is asked for its length", SAMPLING + "sampler_lengths.py", "return _lengths[id(sampler)]", "return len(sampler)", "distributed/test_bystander.py"),
    ("every length needs a copy", SAMPLING + "sampler_lengths.py", "return are_data and", "return False and", RECORDING),
    ("missed batches stay unknown", SAMPLING + "late_pass.py", "if plan.has_unknown_indices else _Redrawn()", "if False else _Redrawn()", LATE),
    ("a sampler's copy moves generators", SAMPLING + "sampler_copy.py", "in _all_generators(sampler_class):", "in ():", RECORDING),
    ("the sanity check is logged", "lightning/callback.py", "if not trainer.sanity_checking:\n            stage.finish_pass", "if True:\n            stage.finish_pass", "lightning/test_callback.py"),
    ("the error bound is halved", "metrics/auroc.py", "tied_pairs / (2 *", "tied_pairs / (4 *", "core/test_histograms.py"),
    ("DeLong divides by n", "analysis/delong.py", "(count - 1) / count", "count / count", "core/test_intervals.py"),
    ("the bootstrap is not paired", "analysis/comparison.py", "metrics_b, options.seed)", "metrics_b, options.seed + 1)", "core/test_compare.py"),
]  # fmt: skip


def caught(copy, file, right, wrong, tests):
    path = copy / "lightning_evalkit" / file
    source = path.read_text()
    if source.count(right) != 1:
        sys.exit(f"{file} has {right!r} {source.count(right)} times; bring this script up to date")
    path.write_text(source.replace(right, wrong))
    try:
        command = [sys.executable, "-m", "pytest", "-x", "--hypothesis-profile=first-failure", f"tests/{tests}"]
        environment = {**os.environ, "PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, cwd=copy, env=environment, capture_output=True, check=False).returncode == 1
    finally:
        path.write_text(source)


if __name__ == "__main__":
    chosen = [fault for fault in FAULTS if not sys.argv[1:] or fault[0] in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(ROOT, f"{folder}/copy", ignore=shutil.ignore_patterns(".*", "__pycache__")))
        found = []
        for title, *fault in chosen:
            found.append(caught(copy, *fault))
            print("caught" if found[-1] else "MISSED", title, flush=True)
    print(f"{sum(found)} of {len(found)} caught")
    sys.exit(not all(found))
