"""Stored manifests resume, and damaged ones get a clear error."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from sklearn.metrics import brier_score_loss, log_loss

from lightning_evalkit import AUROC, FBetaScore, FunctionMetric
from lightning_evalkit.kfold.folder import RunFolder
from tests.kfold.models import Cost, Factory, Model, assert_exact, crash, metric_modules, run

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


def test_a_run_of_version_1_that_was_given_hydra_lists_is_found_and_resumes():
    folder = Path("lightning_logs/cross_validation_0")
    config = OmegaConf.create({"metrics": ["f1", "auroc"], "class_names": ["well", "ill"]})
    crash(1, **config)
    manifest = json.loads((STORED / "manifest-v1.json").read_text())
    manifest["settings"] |= {name: {"class": "ListConfig"} for name in config}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="class_names was"):
        run(log_dir=folder, metrics=config.metrics)
    factory = Factory()
    result = run(factory, **config)
    assert (Path(result.log_dir), len(factory.models)) == (folder, 2)
    assert_exact(result.pooled)


def test_two_closures_or_lambdas_are_different_functions():
    def above(threshold):
        return FunctionMetric(lambda target, probabilities: (probabilities > threshold).mean(), name="share")

    crash(1, log_dir="cv", metrics=[above(0.5)])
    with pytest.raises(ValueError, match="metrics was"):
        run(log_dir="cv", metrics=[above(0.9)])
    assert len(run(log_dir="cv", metrics=[above(0.5)]).folds) == 3


def test_a_function_metric_resumes_only_with_the_same_function_and_arguments():
    function = partial(log_loss, normalize=True)
    crash(1, log_dir="cv", metrics=[FunctionMetric(function)])
    changed = [
        FunctionMetric(partial(log_loss, normalize=False)),
        FunctionMetric(brier_score_loss),
        FunctionMetric(function, name="other"),
        FunctionMetric(function, higher_is_better=True),
    ]
    for metric in changed:
        with pytest.raises(ValueError, match="metrics was"):
            run(log_dir="cv", metrics=[metric])
    factory = Factory()
    run(factory, log_dir="cv", metrics=[FunctionMetric(partial(log_loss, normalize=True))])
    assert len(factory.models) == 2


def with_setting(name, text, sample="manifest-v1.json"):
    """A stored manifest in which one setting is replaced by this JSON text."""
    document = json.loads((STORED / sample).read_text())
    document["settings"][name] = "PLACE"
    return json.dumps(document).replace('"PLACE"', text)


def test_extreme_manifests_are_refused_with_a_short_message():
    crash(1, log_dir="cv")
    cases = [
        (with_setting("k", "1" + "0" * 30), "k was 1000"),
        (with_setting("k", "9" * 100_000), "damaged"),
        (with_setting("k", "-1"), "number of folds"),
        (with_setting("k", "true"), "number of folds"),
        (with_setting("k", "1e999"), "number of folds"),
        (with_setting("seed", "[" * 30 + "]" * 30), "seed was"),
        (with_setting("seed", "[" * 31 + "]" * 31), "limit of 32 levels"),
        (with_setting("seed", '{"a":' * 900 + "0" + "}" * 900), "limit of 32 levels"),
        ("[" * 1_000_000, "limit of 32 levels"),
        (with_setting("seed", json.dumps("x" * 10**6), "manifest-v2.json"), "seed was"),
        (with_setting("seed", json.dumps([[]] * 10**6)), "limit of 1,000,000 values"),
        (with_setting("seed", "0") + " " * 2**24, "limit of 16 MiB"),
    ]
    for content, message in cases:
        MANIFEST.write_text(content)
        with pytest.raises(ValueError, match=message) as caught:
            run(log_dir="cv")
        assert len(str(caught.value)) < 3000


def test_without_log_dir_a_damaged_folder_is_skipped_and_kept():
    damaged = Path("lightning_logs/cross_validation_0/manifest.json")
    damaged.parent.mkdir(parents=True)
    damaged.write_text("[" * 100_000)
    assert run(k=2).log_dir == "lightning_logs/cross_validation_1"
    assert damaged.read_text() == "[" * 100_000


@pytest.mark.parametrize("version", [1, 2])
def test_a_long_hyperparameter_resumes_and_is_still_compared(version):
    class WithVocabulary(Model):
        def __init__(self, crash, words):
            super().__init__(crash=crash)
            self.hparams["words"] = words

    # In full, the longer one would be over the size limit.
    words = ["word"] * 5000 if version == 1 else ["x" * 2**20] * 17
    with pytest.raises(RuntimeError, match="power cut"):
        run(Factory(WithVocabulary, crash_at=1, words=words), log_dir="cv")
    if version == 1:
        document = json.loads((STORED / "manifest-v1.json").read_text())
        document["training"]["hparams.words"] = words
        MANIFEST.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"hparams\.words was"):
        run(Factory(WithVocabulary, words=words[1:]), log_dir="cv")
    assert_exact(run(Factory(WithVocabulary, words=words), log_dir="cv").pooled)


ODD_VALUES = [
    *["null", "true", "0", "-1", "2", "1.5", "1e999", "NaN", "9" * 30, "9" * 5000, '""', '"\\ud800"', "[]", "{}"],
    *['{"options": []}', '{"class": {}}', "[" * 25 + "]" * 25, "[" * 500 + "]" * 500, "[" * 50_000],
]


def damage(content, generator):
    """Replace or remove one value at any depth, or overwrite a run of bytes."""
    if generator.random() < 0.3:
        start = generator.randrange(len(content))
        end = start + generator.choice([0, 1, 10, len(content)])
        return content[:start] + generator.randbytes(generator.randrange(3)) + content[end:]
    document = json.loads(content)
    parent = document
    key = generator.choice(list(parent))
    while isinstance(parent[key], dict) and generator.random() < 0.8:
        parent = parent[key]
        key = generator.choice(list(parent))
    parent[key] = "PLACE"
    if generator.random() < 0.2:
        del parent[key]
    return json.dumps(document).replace('"PLACE"', generator.choice(ODD_VALUES)).encode()


def test_randomly_damaged_manifests_open_or_get_a_clear_error(num_cases=400):
    crash(1, log_dir="cv", metrics=metric_modules())
    current = json.loads(MANIFEST.read_text())
    folder = RunFolder("cv", current["settings"])
    samples = [(STORED / name).read_bytes() for name in ("manifest-v1-metrics.json", "manifest-v2.json")]
    generator = random.Random(0)
    for _ in range(num_cases):
        MANIFEST.write_bytes(damage(generator.choice(samples), generator))
        try:
            finished = folder.load_finished_folds()
            folder.check_same_training(current["training"])
        except ValueError as error:
            assert "another log_dir" in str(error)
        else:
            assert list(finished) == [0]
