#!/bin/sh
# Runs the tests on the oldest supported libraries with Python 3.10, and on Python 3.13. Too slow for CI.
# Usage: test_versions.sh [oldest] [newest]. Set PYTHON_OLDEST and PYTHON_NEWEST if they are not on PATH.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- oldest newest

for which in "$@"; do
    folder="${ENVIRONMENTS:-.}/.venv-$which"
    case $which in
    oldest)
        # TensorBoard 2.18 needs pkg_resources, and its protobuf code predates protobuf 6.
        PYTHON=${PYTHON_OLDEST:-python3.10} TORCH_VERSION=2.4.0 sh scripts/environment.sh "$folder" --editable ".[dev]" \
            torch==2.4.0 lightning==2.4.0 pytorch-lightning==2.4.0 tensorboard==2.18.0 numpy==1.26.4 \
            "setuptools<81" "protobuf<6" "transformers<5"
        ;;
    newest)
        PYTHON=${PYTHON_NEWEST:-python3.13} sh scripts/environment.sh "$folder" --editable ".[dev]"
        ;;
    *)
        echo "Unknown choice '$which': give oldest or newest" >&2
        exit 2
        ;;
    esac
    "$folder/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
done
