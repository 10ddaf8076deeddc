"""Makes the README's screenshot of the Evaluation tab, from a small sweep on handwritten digits.

Run from the repository's root, with chromium on PATH: python -m scripts.make_screenshot
"""

import tempfile

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from examples.digits import Classifier
from lightning_evalkit import EvalCallback
from tests.dashboard.driving import count_records, open_tab, running_browser, tensorboard, wait_for_records


class TunedClassifier(Classifier):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def sweep(folder):
    images, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16).float().view(-1, 8, 8), torch.tensor(digits))
    for lr in (0.001, 0.003, 0.01):
        L.seed_everything(0)
        train, val = random_split(dataset, [400, 1397])
        logger = TensorBoardLogger(folder, name="")
        callback = EvalCallback(inputs=0, intervals=0.95)
        trainer = L.Trainer(max_epochs=12, logger=logger, callbacks=[callback], enable_checkpointing=False)
        trainer.fit(TunedClassifier(lr), DataLoader(train, 32, shuffle=True), DataLoader(val, 256))


def main():
    with tempfile.TemporaryDirectory() as folder:
        sweep(folder)
        with tensorboard(folder) as address, running_browser() as browser:
            wait_for_records(address, count_records(folder))
            page = browser.new_page(viewport={"width": 1400, "height": 1800})
            tab = open_tab(page, address)
            tab.get_by_label("Only version_2").click()
            tab.get_by_role("button", name="Best", exact=True).click()
            tab.get_by_label("Class", exact=True).select_option(label="8")
            tab.locator("#heading h1").click()
            page.wait_for_timeout(1000)
            gallery = tab.locator("#mistakes").bounding_box()
            height = gallery["y"] + gallery["height"] + 10
            page.screenshot(
                path="docs/images/evaluation-tab.png", clip={"x": 0, "y": 0, "width": 1400, "height": height}
            )


if __name__ == "__main__":
    main()
