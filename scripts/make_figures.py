"""Makes the figures of the README and of docs/plots.md, from models that it trains on scikit-learn's own data.

Usage: python scripts/make_figures.py [FOLDER]. The folder is docs/images by default.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes, load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_evalkit import evaluate, summarize


def digit_reports():
    """Three models and five seeds. Each seed draws its own 100 training images, and all share the test images."""
    images, digits = load_digits(return_X_y=True)
    pool, test, pool_digits, test_digits = train_test_split(
        images / 16, digits, test_size=1000, stratify=digits, random_state=0
    )
    reports = {}
    for seed in range(5):
        train, _, train_digits, _ = train_test_split(
            pool, pool_digits, train_size=100, stratify=pool_digits, random_state=seed
        )
        models = {
            "k-NN": KNeighborsClassifier(15),
            "forest": RandomForestClassifier(random_state=seed),
            "MLP": MLPClassifier(solver="lbfgs", alpha=0.1, max_iter=3000, random_state=seed),
        }
        for name, model in models.items():
            scores = model.fit(train, train_digits).predict_proba(test)
            reports.setdefault(name, []).append(evaluate(scores, test_digits, intervals=None))
    return reports


def three_models():
    reports = digit_reports()
    summary = summarize(reports)
    figure = Figure(figsize=(10.5, 3.7), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    summary.plot("pr", left)
    summary.plot("reliability", middle)
    reports["MLP"][0].plot("confusion", right)
    right.set_title("MLP, first seed", loc="left", fontsize=8, pad=5)
    return figure


def overview():
    """Does diabetes progress faster than the median? Each patient's score comes from a model that has not seen them."""
    features, progression = load_diabetes(return_X_y=True, scaled=False)
    target = np.where(progression > np.median(progression), "fast", "slow")
    model = make_pipeline(StandardScaler(), LogisticRegression())
    scores = cross_val_predict(model, features, target, method="predict_proba")[:, 0]
    age = np.select([features[:, 0] < 40, features[:, 0] < 60], ["19 to 39", "40 to 59"], "60 to 79")
    groups = {"age": age, "BMI": np.where(features[:, 2] < 25, "below 25", "from 25")}
    return evaluate(scores, target, pos_label="fast", groups=groups).plot()


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "images"
    three_models().savefig(folder / "three-models.png", dpi=180)
    overview().savefig(folder / "overview.png", dpi=150)
