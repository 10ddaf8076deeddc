"""A multilabel classifier whose evaluation is set up in YAML alone: this file never imports the callback.

$ pip install "jsonargparse[signatures]"
$ python examples/multilabel_cli.py --config examples/multilabel.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import make_multilabel_classification
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

WORDS, TAGS = 40, 4


class Tagger(L.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(WORDS, 32), nn.ReLU(), nn.Linear(32, TAGS))
        self.criterion = nn.BCEWithLogitsLoss()

    def training_step(self, batch):
        word_counts, tags = batch
        return self.criterion(self.net(word_counts), tags)

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Articles(L.LightningDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__()
        self.batch_size = batch_size
        arrays = make_multilabel_classification(3000, WORDS, n_classes=TAGS, n_labels=1, random_state=0)
        dataset = TensorDataset(*(torch.tensor(array).float() for array in arrays))
        self.train, self.val, self.test = random_split(dataset, [2000, 500, 500])

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.batch_size)


def main():
    cli = LightningCLI(Tagger, Articles, run=False)
    cli.trainer.fit(cli.model, cli.datamodule)
    cli.trainer.test(cli.model, cli.datamodule, ckpt_path="best")


if __name__ == "__main__":
    main()
