"""The same metrics in each library. Each function takes a workload and its batches, and returns the values."""

import torch


def ours(workload, batches):
    from lightning_evalkit import Evaluator

    evaluator = Evaluator(list(workload.metrics))
    for scores, target in batches:
        evaluator.update(scores, target)
    return dict(evaluator.compute())


def make_collection(task, columns, names):
    import torchmetrics as tm

    size = {"binary": {}, "multiclass": {"num_classes": columns}, "multilabel": {"num_labels": columns}}[task]
    kinds = {
        "accuracy": tm.Accuracy,
        "precision": tm.Precision,
        "recall": tm.Recall,
        "f1": tm.F1Score,
        "auroc": tm.AUROC,
    }
    averages = {name: "micro" if name == "accuracy" else "macro" for name in names}
    return tm.MetricCollection(
        {n: kinds[n](task=task, average=averages[n], validate_args=False, **size) for n in names}
    )


def torchmetrics(workload, batches):
    collection = make_collection(workload.task, workload.columns, workload.metrics).to(batches[0][0].device)
    for scores, target in batches:
        collection.update(scores, target)
    return {name: float(value) for name, value in collection.compute().items()}


def torcheval(workload, batches):
    from torcheval import metrics as te

    columns, on = workload.columns, {"device": batches[0][0].device}
    if workload.task == "multiclass":
        macro = {"num_classes": columns, "average": "macro", **on}
        makers = {
            "accuracy": lambda: te.MulticlassAccuracy(**on),
            "precision": lambda: te.MulticlassPrecision(**macro),
            "recall": lambda: te.MulticlassRecall(**macro),
            "f1": lambda: te.MulticlassF1Score(**macro),
            "auroc": lambda: te.MulticlassAUROC(**macro),
        }
        metrics = {name: makers[name]() for name in workload.metrics}
    elif workload.task == "binary":
        kinds = (te.BinaryAccuracy, te.BinaryPrecision, te.BinaryRecall, te.BinaryF1Score)
        metrics = {name: kind(threshold=0, **on) for name, kind in zip(workload.metrics, kinds, strict=False)}
        metrics["auroc"] = te.BinaryAUROC(**on)
    else:
        # It has no multilabel precision, recall or F1, so it does less work here.
        metrics = {
            "accuracy": te.MultilabelAccuracy(threshold=0, criteria="hamming", **on),
            "auroc": te.BinaryAUROC(num_tasks=columns, **on),
        }
    for scores, target in batches:
        # One argmax serves all its count metrics, which is the quickest way to use it.
        labels = scores.argmax(1) if workload.task == "multiclass" else scores
        for name, metric in metrics.items():
            if name != "auroc":
                metric.update(labels, target)
            elif workload.task == "multiclass":
                metric.update(scores.softmax(1), target)
            else:
                metric.update(scores.t(), target.t())
    return {name: float(metric.compute().mean()) for name, metric in metrics.items()}


def sklearn(workload, batches):
    from sklearn import metrics as sk

    multiclass, ranked = workload.task == "multiclass", "auroc" in workload.metrics
    target = torch.cat([target for _, target in batches]).cpu().numpy()
    predicted = torch.cat([s.argmax(1) if multiclass else s >= 0 for s, _ in batches]).cpu().numpy()
    average = "binary" if workload.task == "binary" else "macro"
    three = sk.precision_recall_fscore_support(target, predicted, average=average, zero_division=0)
    values = {"accuracy": (target == predicted).mean(), **dict(zip(("precision", "recall", "f1"), three, strict=False))}
    if ranked:
        scores = torch.cat([s.softmax(1) if multiclass else s for s, _ in batches]).cpu().numpy()
        values["auroc"] = sk.roc_auc_score(target, scores, multi_class="ovr")
    return {name: float(values[name]) for name in workload.metrics}


def floor(workload, batches):
    """One copy of the scores."""
    copies = [scores.clone() for scores, _ in batches]
    copies[-1].cpu()
    return {}


LIBRARIES = {function.__name__: function for function in (ours, torchmetrics, torcheval, sklearn, floor)}
