"""Five folds on the breast cancer data. With 569 samples, one test set would be too small to trust.

$ python examples/kfold.py

If you stop it and start it again, it resumes after the last finished fold.
"""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import TensorDataset

from lightning_evalkit import cross_validate


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        # The model scales its own input, so no statistic of a held-out fold reaches the training.
        self.net = nn.Sequential(nn.BatchNorm1d(30, momentum=None), nn.Linear(30, 1))

    def training_step(self, batch):
        features, malignant = batch
        return F.binary_cross_entropy_with_logits(self.net(features).squeeze(1), malignant)

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


def main():
    features, benign = load_breast_cancer(return_X_y=True)
    dataset = TensorDataset(torch.tensor(features).float(), torch.tensor(1 - benign).float())
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 10}
    result = cross_validate(
        Classifier, dataset, k=5, trainer={"max_epochs": 5, "devices": 1, **quiet}, class_names=["benign", "malignant"]
    )
    print(f"\n{result}\n\nPooled: {result.pooled}")


if __name__ == "__main__":
    main()
