#!/bin/sh
# Usage: environment.sh FOLDER PIP_ARGUMENTS...
# Makes a virtual environment with the torch that suits this machine, then installs the rest.
set -eu
folder=$1
shift
torch="torch==${TORCH_VERSION:-2.13.0}"

[ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
install() { "$folder/bin/python" -m pip install --quiet "$@"; }

if ! "$folder/bin/python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"; then
    echo "Installing $torch into $folder"
    if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        # Linux's default build brings several GB of CUDA. Try pip's own sources first, as they may be a mirror.
        install "$torch+cpu" 2>/dev/null ||
            install --retries 1 --extra-index-url https://download.pytorch.org/whl/cpu "$torch+cpu" ||
            { echo "Found no CPU build, so taking the default one"; install "$torch"; }
    else
        install "$torch"
    fi
fi
echo "Installing $*"
install "$@"
