"""The gallery of mistakes, in the tab and in the saved page."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import expect
from torch.utils.data import DataLoader, TensorDataset

import lightning_evalkit
from lightning_evalkit import EvalCallback
from tests.dashboard.driving import open_view, tensorboard
from tests.dashboard.reading import MARKUP, in_both_browsers, saved_rows
from tests.dashboard.samples import yes_or_no
from tests.dashboard.training import CLASSES, Model, loader, trainer

READ_ITEMS = """items => items.map(item => ({
    ...Object.fromEntries([...item.querySelectorAll("dd")].map(fact => [fact.dataset.name, fact.textContent])),
    image: item.querySelector("img")?.src,
    text: item.querySelector("blockquote")?.textContent,
}))"""


def items(page):
    return page.locator(".gallery li").evaluate_all(READ_ITEMS)


@in_both_browsers
def test_the_tab_shows_each_mistakes_image_and_a_cell_filters_them(page, tmp_path):
    features, target = loader().dataset.tensors
    images = torch.randint(256, (120, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model = Model()
    callback = EvalCallback(class_names=CLASSES, inputs=2)
    trainer(tmp_path, callback=callback).validate(model, DataLoader(TensorDataset(features, target, images), 50))
    predicted = model.net(features).argmax(1)

    with tensorboard(tmp_path) as address:
        open_view(page, address)
        expect(page.locator(".gallery img").first).to_have_js_property("naturalWidth", 12)
        page.get_by_role("button", name="Show all").click()
        shown = items(page)
        assert len(shown) == (predicted != target).sum() > 50
        for item in shown:
            index = int(item["id"])
            assert (item["true"], item["predicted"]) == (CLASSES[target[index]], CLASSES[predicted[index]])
            image = Image.open(io.BytesIO(base64.b64decode(item["image"].split(",")[1])))
            assert np.array_equal(image, images[index].permute(1, 2, 0))

        page.get_by_title("true dog, predicted cat").click()
        in_cell = ((target == 1) & (predicted == 0)).nonzero().flatten().tolist()
        assert sorted(int(item["id"]) for item in items(page)) == in_cell
        page.get_by_role("button", name="Show all classes").click()
        assert items(page) == shown


def test_texts_stay_text_and_a_label_filters_them(page, show):
    scores, target = yes_or_no(40, 2)
    texts = [f"={MARKUP} {index}" for index in range(40)]
    report = lightning_evalkit.evaluate(scores, target, task="multilabel", class_names=["spam", "rude"], inputs=texts)
    show(report)
    assert [item["text"] for item in items(page)] == [texts[mistake.id] for mistake in report.mistakes[:12]]
    assert [row["text"] for row in saved_rows(page, "mistakes")] == [f"'{one.text}" for one in report.mistakes]
    expect(page.locator("main img")).to_have_count(0)

    page.get_by_role("row", name="rude").locator(".cell").last.click()
    missed = [str(mistake.id) for mistake in report.mistakes if mistake.true == "rude"]
    assert [item["id"] for item in items(page)] == missed != []
