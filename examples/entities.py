"""Named entities: a tagger gets most tokens right, and far fewer names, which count only if they are whole.

$ python examples/entities.py

Padding and the later pieces of a word have the target -100, as with a Hugging Face tokenizer. They are skipped.
"""

import random

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
# The token ids of each kind of word. Some can be either of two kinds.
WORDS = {"O": range(2, 60), "PER": range(56, 80), "LOC": range(76, 100)}
PADDING = 0
WORD_PIECE = 1
IGNORED = -100
LENGTH = 32


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, len(TAGS))

    def training_step(self, batch):
        tokens, tags = batch
        features, _ = self.lstm(self.embedding(tokens))
        return F.cross_entropy(self.head(features).flatten(0, 1), tags.flatten())

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def make_sentence():
    """Pairs of a token and its tag."""
    pairs = []
    for kind in random.choices(list(WORDS), weights=[4, 1, 1], k=random.randint(4, 8)):
        tags = ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"][: random.randint(1, 2)]
        for tag in tags:
            pairs.append((random.choice(WORDS[kind]), TAGS.index(tag)))
            if random.random() < 0.2:
                pairs.append((WORD_PIECE, IGNORED))
    return pairs + [(PADDING, IGNORED)] * (LENGTH - len(pairs))


def make_loader(size):
    tokens, tags = torch.tensor([make_sentence() for _ in range(size)]).unbind(2)
    return DataLoader(TensorDataset(tokens.contiguous(), tags.contiguous()), batch_size=25)


def main():
    L.seed_everything(0)
    model = Tagger()
    metrics = ["accuracy", "entity_precision", "entity_recall", "entity_f1"]
    evaluation = EvalCallback(metrics, class_names=TAGS, intervals="test")
    trainer = L.Trainer(max_epochs=2, devices=1, log_every_n_steps=10, callbacks=[evaluation])
    trainer.fit(model, make_loader(600), make_loader(200))
    trainer.test(model, make_loader(200))


if __name__ == "__main__":
    main()
