"""Seeded combinations of task, options and ranks, and the numbers that they give. It uses public names only.

`values.jsonl` holds what commit f901759 gave. It was written with that commit first on the path:

    python -m tests.released.cases > tests/released/values.jsonl
"""

import inspect
import json
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import lightning_evalkit as evalkit
from tests.lightning import kit
from tests.ranks import run_ranks

# By number of ranks: the seeds of the cases for `Evaluator`, and those for the callback.
SEEDS = {
    1: (range(200), range(1000, 1030)),
    2: (range(200, 260), range(1030, 1045)),
    3: (range(260, 300), range(1045, 1055)),
}

COUNT_METRICS = "accuracy precision recall specificity f1 f2 jaccard balanced_accuracy mcc kappa kappa_quadratic"
SCORE_METRICS = "auroc auroc_at_fpr_0.3 average_precision recall_at_precision_0.6 recall_at_fpr_0.2 log_loss brier"
METRICS = [*COUNT_METRICS.split(), *SCORE_METRICS.split(), "exact_match", "calibration_error", "confusion_matrix"]


class Case:
    def __init__(self, seed):
        # NumPy promises this generator's stream for ever.
        self.random = random = np.random.RandomState(seed)
        self.task = ["binary", "multiclass", "multilabel"][seed % 3]
        self.size = random.randint(40, 130)
        self.classes = 2 if self.task == "binary" else random.randint(2, 7)
        self.tokens = (3,) if self.chance(0.15) else ()
        self.options = {"task": self.task, "class_dim": -1} if self.tokens else {}
        self.draw_predictions()
        self.draw_extras()
        self.draw_options()

    def chance(self, probability):
        return self.random.rand() < probability

    def choose(self, *choices):
        return choices[self.random.randint(len(choices))]

    def draw_predictions(self):
        shape = (self.size, *self.tokens)
        two_columns = self.task == "binary" and self.chance(0.25)
        by_class = self.task == "multiclass" or two_columns
        if by_class:
            self.target = self.random.randint(self.classes, size=shape)
            signal = np.eye(self.classes)[self.target]
        else:
            self.target = (self.random.rand(*shape, *[self.classes] * (self.task == "multilabel")) < 0.35).astype(int)
            signal = self.target - 0.5
        # Rounded, so that every machine has the same bits.
        self.preds = (self.random.normal(size=signal.shape) + 1.5 * signal).round(self.choose(0, 1, 4, 4))
        form = self.choose("logits", "logits", "logits", "probabilities", "probabilities", "labels")
        if form == "probabilities":
            odds = np.exp(self.preds)
            self.preds = (odds / (odds.sum(-1, keepdims=True) if by_class else 1 + odds)).round(5)
        elif form == "labels":
            self.preds = self.preds.argmax(-1) if by_class else (self.preds > 0).astype(int)
            self.options["num_labels" if self.task == "multilabel" else "num_classes"] = self.classes
            self.options.pop("class_dim", None) if self.task != "multilabel" else None
        self.has_scores = form != "labels"
        if two_columns or self.chance(0.3):
            self.options["task"] = self.task
        if self.has_scores and self.chance(0.3):
            self.options["scores"] = form
        if self.has_scores and self.task != "multiclass" and self.chance(0.4):
            self.preds = self.preds.astype(np.float32)
        if self.chance(0.25):
            self.options["ignore_index"] = self.choose(-1, -100, 0 if self.task == "multiclass" else 255)
            self.target[self.random.rand(*self.target.shape) < 0.15] = self.options["ignore_index"]

    def draw_extras(self):
        self.extras = {}
        if self.chance(0.25):
            self.extras["weights"] = self.random.exponential(size=self.size).round(2)
        if self.chance(0.35):
            self.extras["ids"] = self.random.permutation(self.size)
        self.sites = self.random.randint(3, size=self.size) if self.chance(0.3) else None

    def draw_options(self):
        names = METRICS + ["top_2_accuracy", "auroc_ovo"] * (self.task == "multiclass")
        self.metrics = (
            None if self.chance(0.15) else ["f1", *{self.choose(*names): 0 for _ in range(6)}.keys() - {"f1"}]
        )
        self.metrics = self.metrics and sorted(self.metrics)
        optional = {
            "average": (0.4, self.choose("micro", "macro", "weighted", None)),
            "zero_division": (0.2, self.choose(0, 1, "nan")),
            "class_names": (0.2, [f"name {index}" for index in range(self.classes)]),
            "intervals": (0.35, self.choose(0.9, 0.95)),
            "save_predictions": (0.2, True),
            "max_score_bytes": (0.12, 600),
            "seed": (0.2, 7),
        }
        if self.task != "multiclass" and self.has_scores:
            per_label = np.linspace(0.3, 0.6, self.classes).tolist()
            optional["threshold"] = (0.3, self.choose(0.3, per_label if self.task == "multilabel" else 0.7))
            optional["tune_threshold"] = (0.3, self.choose("f1", "mcc", "precision>=0.7", "recall>=0.9", "fpr<=0.1"))
        self.options |= {name: value for name, (share, value) in optional.items() if self.chance(share)}

    def batch(self, rows):
        extras = {name: torch.tensor(values[rows]) for name, values in self.extras.items()}
        if self.sites is not None:
            extras["groups"] = {"site": torch.tensor(self.sites[rows])}
        return {"preds": torch.tensor(self.preds[rows]), "target": torch.tensor(self.target[rows]), **extras}


def checksum(*arrays):
    """One number that changes with any value of the arrays, and with their order."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    return float(np.nan_to_num(values, nan=-1, posinf=99, neginf=-99) @ np.cos(np.arange(len(values))))


def numbers(report):
    found = {"read as": f"{report.task} {report.scores}", "sizes": [report.num_samples, report.num_rows]}
    found["classes"] = report.class_names
    found["support"] = checksum(report.support)
    for name, result in report.results.items():
        per_class = None if result.per_class is None else checksum(result.per_class)
        found[name] = [result.value, per_class, result.average, result.error_bound, result.informative]
        if result.interval:
            found[f"{name} interval"] = [*result.interval, result.interval_method]
    for name in ("threshold", "tuned_threshold", "confusion_matrix"):
        if getattr(report, name) is not None:
            found[name] = checksum(getattr(report, name))
    if report.curves:
        found["curves"] = [checksum(c.thresholds, c.tp, c.fp, *c.roc(), *c.pr()) for c in report.curves.values()]
    if report.reliability:
        found["reliability"] = checksum(report.reliability.predicted, report.reliability.observed)
    if report.predictions:
        saved = report.predictions
        found["predictions"] = checksum(saved.target, saved.predicted if saved.scores is None else saved.scores)
    if report.mistakes:
        found["mistakes"] = [[m.id, m.true, m.predicted, m.confidence] for m in report.mistakes[:3]]
    found["notes"] = sorted(report.notes)
    found["findings"] = len(report.findings)
    for value, part in report.slices.get("site", {}).items():
        found[f"site {value}"] = numbers(part)
    return found


def evaluator_case(seed):
    case = Case(seed)
    own = np.array_split(np.arange(case.size), dist.get_world_size())[dist.get_rank()]
    evaluator = evalkit.Evaluator(case.metrics, **case.options)
    for rows in np.array_split(own, case.choose(1, 2, 5)):
        evaluator.update(**case.batch(rows))
    report = evaluator.compute()
    found = numbers(report)
    if report.predictions and dist.get_world_size() == 1:
        case.preds = np.concatenate([np.roll(case.preds[:20], 1, 0), case.preds[20:]])
        evaluator.reset()
        evaluator.update(**case.batch(own))
        for name, change in evalkit.compare(report, evaluator.compute()).items():
            found[f"{name} compared"] = [change.difference, *change.interval, change.p_value, change.method]
    return found


def callback_case(seed):
    case = Case(seed)
    options = {"per_class": case.chance(0.3), "prefix": case.choose("", "", "head"), **case.options}
    callback = evalkit.EvalCallback(case.metrics, **options)
    model = kit.Echo(lambda batch: case.batch(batch[0].numpy()))
    loaders = {name: DataLoader(TensorDataset(torch.arange(size)), 16) for name, size in (("a", case.size), ("b", 37))}
    loaders = loaders if case.chance(0.2) else loaders["a"]
    trainer = kit.on_ranks(callback)
    found = {}
    for run in (trainer.validate, trainer.test):
        run(model, loaders, verbose=False)
        found |= {key: float(value) for key, value in trainer.callback_metrics.items()}
    test = callback.reports["test"]
    test = test["b"] if isinstance(test, dict) else test
    return found | {f"{name} interval": result.interval for name, result in test.results.items()}


def run_cases():
    """The results of the cases for this number of ranks, by seed."""
    warnings.simplefilter("ignore")
    results = {}
    for run, seeds in zip((evaluator_case, callback_case), SEEDS[dist.get_world_size()], strict=True):
        for seed in seeds:
            try:
                results[str(seed)] = run(seed)
            except ValueError:
                results[str(seed)] = "ValueError"
    return json.loads(json.dumps(results))


def signatures():
    """The arguments of all that is exported, each with its kind and default."""
    found = {}
    for name in evalkit.__all__:
        exported = getattr(evalkit, name)
        functions = {name: exported}
        if inspect.isclass(exported):
            members = inspect.getmembers(
                exported, lambda member: inspect.isfunction(member) or inspect.ismethod(member)
            )
            methods = "update compute reset to forward formula per_row per_class interval slice worst_slice save load"
            public = [*methods.split(), "save_html", "to_pandas", "__init__"]
            ours = [(key, member) for key, member in members if member.__module__.startswith("lightning_evalkit")]
            functions = {f"{name}.{key}": member for key, member in ours if key in public}
        for key, function in functions.items():
            parameters = inspect.signature(function).parameters.values()
            found[key] = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
    return found


if __name__ == "__main__":
    from tests.released import cases

    print(json.dumps({"signatures": signatures()}))
    for world_size in SEEDS:
        for seed, result in run_ranks(cases.run_cases, world_size, timeout=600)[0].items():
            print(json.dumps({seed: result}, separators=(",", ":")))
