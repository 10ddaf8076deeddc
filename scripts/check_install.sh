#!/bin/sh
# Installs a wheel, and then the git URL, outside the checkout, and runs the demo on each.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$checkout/examples/digits.py" .

run_demo() {
    rm -rf lightning_logs
    timeout 300 env/bin/python digits.py >output.txt 2>&1 || { cat output.txt; exit 1; }
    grep "test/auroc" output.txt
    report=$(find lightning_logs -name "*test*.json" -o -path "*test*" -name "*.json" | head -n 1)
    env/bin/lightning-evalkit show "$report" --html report.html | grep auroc
    env/bin/python -c "
from importlib import metadata, resources
assert resources.files('lightning_evalkit').joinpath('py.typed').is_file()
assert metadata.entry_points(group='tensorboard_plugins')['evalkit'].load().plugin_name == 'evalkit'"
}

"${PYTHON:-python3}" -m venv builder
builder/bin/python -m pip install --quiet build
builder/bin/python -m build --outdir dist "$checkout" >build.txt 2>&1 || { cat build.txt; exit 1; }
sh "$checkout/scripts/environment.sh" env "$(ls dist/*.whl)[examples]"
run_demo
env/bin/python -m pip install --quiet --force-reinstall --no-deps "git+file://$checkout"
run_demo
