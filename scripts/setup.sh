# Sourced by the other scripts. `install EXTRAS` makes .venv if it is missing and installs the project in it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Newer Pythons get newer, faster JAX. $PYTHON overrides the choice.
newest_python() {
    local python
    for python in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$' | sort -u) \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
        "$python" -c 'import sys, ensurepip, ssl
assert (3, 11) <= sys.version_info < (3, 15) and sys.version_info.releaselevel == "final" and not sys.abiflags
print(sys.hexversion, sys.executable)' 2>/dev/null || true
    done | sort -n | tail -n 1 | cut -d ' ' -f 2-
}

has_nvidia_gpu() {
    nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null
}

install() {
    local extras=$1 python stamp
    if has_nvidia_gpu; then extras=cuda12${extras:+,$extras}; fi
    if [ ! -x "$venv/bin/python" ]; then
        python=${PYTHON:-$(newest_python)}
        if [ -z "$python" ]; then
            echo "error: jaxdraft needs Python 3.11 or newer, with the venv module. Set PYTHON to one." >&2
            exit 2
        fi
        "$python" -m venv "$venv"
    fi
    stamp=$venv/.installed-$extras
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing jaxdraft${extras:+[$extras]} in $venv" >&2
        # uv takes seconds where pip takes minutes, but only pip reads pip's own settings, such as a mirror.
        { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv &&
            "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --editable "$root${extras:+[$extras]}"; } ||
            "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}"
        cp "$root/pyproject.toml" "$stamp"
    fi
}
