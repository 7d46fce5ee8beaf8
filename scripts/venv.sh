# Sourced by the other scripts: activates .venv, with metajax and the extras in $1 installed in it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
stamp=".venv/installed$1"
if ! cmp -s setup.cfg "$stamp"; then
    python -m pip install --quiet --editable ".$1"
    cp setup.cfg "$stamp"
fi
