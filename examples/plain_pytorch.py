"""Metrics in a plain PyTorch loop, on imbalanced data: accuracy flatters the model, and F1 does not.

$ python examples/plain_pytorch.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import Accuracy, Evaluator


def make_loader(size):
    """About 5% positives, which the features explain only in part."""
    x = torch.randn(size, 10)
    y = x[:, :2].sum(1, keepdim=True) + 1.5 * torch.randn(size, 1) > 3.4
    return DataLoader(TensorDataset(x, y.float()), batch_size=100)


def main():
    torch.manual_seed(0)
    train, test = make_loader(5000), make_loader(5000)
    model = nn.Linear(10, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    # One metric is a module: update it with each batch, compute it at the end, and reset it.
    accuracy = Accuracy(task="binary")
    for epoch in range(5):
        for x, y in train:
            logits = model(x)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, y).backward()
            optimizer.step()
            accuracy.update(logits, y)
        print(f"epoch {epoch}: training accuracy {accuracy.compute():.3f}")
        accuracy.reset()

    # Several metrics share an Evaluator.
    evaluator = Evaluator(task="binary", intervals=0.95)
    with torch.no_grad():
        for x, y in test:
            evaluator.update(model(x), y)
    report = evaluator.compute()
    print(f"\n{report}\n")
    print(f"Accuracy is {report['accuracy']:.2f}, but F1 is {report['f1']:.2f}: most positives are missed.")


if __name__ == "__main__":
    main()
