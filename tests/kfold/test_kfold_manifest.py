"""Stored manifests resume, and damaged ones get a clear error."""

import json
from pathlib import Path

import pytest

from lightning_evalkit import AUROC, FBetaScore
from tests.kfold.models import Cost, Factory, assert_exact, crash, metric_modules, run

STORED = Path(__file__).with_name("stored")
MANIFEST = Path("cv/manifest.json")


def test_the_manifest_of_version_1_resumes_and_others_get_a_clear_error():
    crash(1, log_dir="cv")
    saved = (STORED / "manifest-v1.json").read_text()
    newer = json.dumps({**json.loads(saved), "version": 3})
    for content, message in [(newer, "version 3, newer"), (saved[:50], "damaged"), ("[]", "damaged")]:
        MANIFEST.write_text(content)
        with pytest.raises(ValueError, match=message):
            run(log_dir="cv")
    MANIFEST.unlink()
    with pytest.raises(ValueError, match="no manifest"):
        run(log_dir="cv")
    MANIFEST.write_text(saved)
    assert_exact(run(Factory(crash_at=2), log_dir="cv").pooled)


@pytest.mark.parametrize("sample", ["manifest-v1-metrics.json", "manifest-v2.json"])
def test_a_stored_run_with_metric_modules_is_found_and_resumes_only_with_the_same_metrics(sample):
    folder = Path("lightning_logs/cross_validation_0")
    crash(1, metrics=metric_modules())
    (folder / "manifest.json").write_bytes((STORED / sample).read_bytes())
    for change in [{"f2": FBetaScore(beta=2)}, {"auroc": AUROC(max_fpr=0.5)}, {"cost": Cost(6)}]:
        with pytest.raises(ValueError, match="metrics was"):
            run(log_dir=folder, metrics=metric_modules(**change))
    factory = Factory()
    result = run(factory, metrics=metric_modules())
    assert Path(result.log_dir) == folder
    assert len(factory.models) == 2
    assert_exact(result.pooled)
