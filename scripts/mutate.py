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
# The fault, its file, the right and the wrong code, and the tests that should catch it.
FAULTS = [
    ("> at the threshold", "states/tallies.py", "scores >= (cut", "scores > (cut", INPUTS),
    ("a tie counts as a win", "formulas/ranking.py", "(table.hits, table.fp) +", "(table.hits, table.fp_above) +", SKLEARN),
    ("ties missed across classes", "states/counting.py", 'thresholds[own], "right")', 'thresholds[own], "left")', SKLEARN),
    ("a range forgets the higher ones", "states/counting.py", "+= beyond[index]", "+= 0", SKLEARN),
    ("top-k ties go to the lower class", "states/tallies.py", "target) > target[", "target) < target[", SKLEARN),
    ("positives stay among negatives", "states/runs.py", "flat[cells] = np.nan", "pass", SKLEARN),
    ("ignored cells are ranked", "states/runs.py", "negatives[~batch.valid.T] = np.nan", "pass", SKLEARN),
    ("weighted average is plain", "formulas/averaging.py", 'how == "weighted"', "False", SKLEARN),
    ("ignored class is averaged", "batch/layout.py", "0 <= index <", "0 < index <", INPUTS),
    ("saturated softmax", "states/keys.py", "if len(sure):", "if False:", INPUTS),
    ("early batches stay probabilities", "states/scores.py", "if run.kind != kind:", "if False:", INPUTS),
    ("no slack above 1", "batch/checks.py", "SLACK = 1e-4", "SLACK = 0", INPUTS),
    ("label C of C classes passes", "batch/checks.py", "return highest < min(", "return highest <= min(", ERRORS),
    ("a reset keeps the evidence", "states/accumulator.py", "self.evidence = Evidence()", 'self.evidence = vars(self).get("evidence", Evidence())', ERRORS),
    ("a reset keeps the counts", "states/accumulator.py", "Bank] = {}", 'Bank] = vars(self).get("banks", {})', "core/test_stateful.py"),
    ("compute changes the state", "states/scores.py", "list(self.waiting), list(self.runs)", "self.waiting, self.runs", "core/test_folding.py"),
    ("held batches are not copied", "states/accumulator.py", "append(batch.copy())", "append(batch)", "core/test_contract.py"),
    ("counts are not summed over ranks", "merging/rounds.py", "summed[index] = piece", "_ = piece", "core/test_stateful.py"),
    ("a repeated id counts twice", "merging/ids.py", "np.split(counts[banked:]", "np.split(counts[banked:] | True", "core/test_stateful.py"),
    ("ranks may disagree", "merging/headers.py", "if first.get(name) != header", "if False and first.get(name) != header", "core/test_sync.py"),
    ("the padding counts", "sampling/coverage.py", "plan.padding[0] == old.batches and not has_ids", "False", "distributed/test_loader_setups.py"),
    ("the sanity check is logged", "lightning/hooks.py", "if not trainer.sanity_checking:\n            self._finish", "if True:\n            self._finish", "lightning/test_callback.py"),
    ("the error bound is halved", "formulas/ranking.py", "* tied / (2 *", "* tied / (4 *", "core/test_folding.py"),
    ("DeLong divides by n", "formulas/uncertainty.py", "(count - 1) / count", "count / count", "core/test_intervals.py"),
    ("the bootstrap is not paired", "comparison/paired.py", "chosen[1], analyses.seed)", "chosen[1], analyses.seed + 1)", "core/test_compare.py"),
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
