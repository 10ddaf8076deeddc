"""An unchanged Hugging Face text classifier: tiny, built from a config, with nothing to download.

$ pip install transformers
$ python examples/huggingface.py

The steps only ever see `outputs.loss`. The callback takes the logits and labels from inside the model.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

from lightning_evalkit import EvalCallback

TOPICS = ["sport", "science", "travel"]


class TextClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=100, num_labels=len(TOPICS), **size))

    def training_step(self, batch):
        return self.bert(**batch).loss

    def validation_step(self, batch):
        self.log("val/loss", self.bert(**batch).loss)

    def test_step(self, batch):
        self.log("test/loss", self.bert(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def make_loader(size):
    """Texts of 16 tokens. Each topic has ten words of its own, which make up a fifth of its texts."""
    topics = torch.randint(len(TOPICS), (size,))
    own_words = 10 * (topics[:, None] + 1) + torch.randint(10, (size, 16))
    texts = torch.where(torch.rand(size, 16) < 0.2, own_words, torch.randint(1, 100, (size, 16)))
    return DataLoader([{"input_ids": text, "labels": topic} for text, topic in zip(texts, topics, strict=True)], 50)


def main():
    L.seed_everything(0)
    model = TextClassifier()
    trainer = L.Trainer(max_epochs=3, devices=1, log_every_n_steps=10, callbacks=[EvalCallback(class_names=TOPICS)])
    trainer.fit(model, make_loader(1500), make_loader(300))
    trainer.test(model, make_loader(300))


if __name__ == "__main__":
    main()
