#!/usr/bin/env bash
# Installs the locked dependencies into .venv, then runs one of:
#   ./launch.sh [flags]          the held-out-digit study
#   ./launch.sh COMMAND [...]    any `jaxuq` command: paper, rotation, fit, ...
#   ./launch.sh test [...]       the tests
#   ./launch.sh newest [...]     the tests, on the newest Python here and no locked versions
#   ./launch.sh lowest [...]     the tests, on the lowest versions that pyproject.toml allows
#   ./launch.sh pytorch          adds PyTorch, transformers and timm, for their tests
#   ./launch.sh docs             builds the manual, as site/index.html
#   ./launch.sh lock [--upgrade] writes requirements.lock from pyproject.toml
# Set PYTHON to choose the interpreter that .venv is first made from.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
uv=$root/.uv/bin/uv
bin=$root/.venv/bin

find_python() {
  for name in ${PYTHON:+"$PYTHON"} python3 python python3.{14,13,12,11}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$name" -c 'import sys; print(sys.executable)'
      return
    fi
    [[ -z ${PYTHON:-} ]] || break
  done
  echo "error: jaxuq needs Python 3.11 or later. Install it, or set PYTHON to it." >&2
  return 1
}

get_uv() {
  [[ ! -x $uv ]] || return 0
  if command -v uv >/dev/null; then
    uv=uv
    return
  fi
  local python
  python=$(find_python)
  if ! "$python" -m venv "$root/.uv"; then
    echo "error: Python's venv module is needed: apt install python3-venv" >&2
    return 1
  fi
  "$root/.uv/bin/pip" install --quiet --disable-pip-version-check uv
}

newest_python() {
  for name in python3 python3.{12..19} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
    "$name" -c 'import sys; print(sys.version_info.minor, sys.executable)' 2>/dev/null || true
  done | sort -n | tail -n 1 | cut -d ' ' -f 2-
}

# run_tests ENVIRONMENT [pytest's arguments]
run_tests() {
  cd "$root"
  # The tests start many interpreters, each of which would compile its imports anew.
  export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$1/bytecode
  exec "$1/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 \
    --dist=loadgroup --no-loadscope-reorder "${@:2}"
}

# install NAME [what to add]: does nothing, and needs no network, once it has succeeded.
install() {
  local stamp=$root/.venv/installed-$1 wanted python
  shift
  wanted="$root $(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)"
  [[ ! -x $bin/python || $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || return 0
  echo "Installing into $root/.venv" >&2
  get_uv
  if [[ ! -x $bin/python ]]; then
    python=$(find_python)
    "$uv" venv --quiet --clear --python "$python" "$root/.venv"
  fi
  (cd "$root" && "$uv" pip install --quiet --python "$bin/python" \
    --constraint requirements.lock "$@")
  echo "$wanted" >"$stamp"
}

case ${1:-} in
  test)
    install test --editable '.[pretrained,tables,tfds]' --group dev
    run_tests "$root/.venv" "${@:2}"
    ;;
  newest)
    get_uv
    cd "$root"
    "$uv" venv --quiet --allow-existing --python "$(newest_python)" .venv-newest
    "$uv" pip install --quiet --python .venv-newest --upgrade --editable . --group dev
    .venv-newest/bin/python -c 'import jax, sys; print(sys.version, "JAX", jax.__version__)'
    run_tests "$root/.venv-newest" "${@:2}"
    ;;
  lowest)
    get_uv
    cd "$root"
    python=$(find_python)
    "$uv" venv --quiet --clear --python "$python" .venv-lowest
    "$uv" pip install --quiet --python .venv-lowest --resolution lowest-direct \
      --only-binary :all: --no-binary jaxuq --editable . --group dev
    run_tests "$root/.venv-lowest" "${@:2}"
    ;;
  pytorch)
    install test --editable '.[pretrained,tables,tfds]' --group dev
    # By pip, whose configuration may offer a CPU build in place of gigabytes of CUDA.
    "$bin/python" -m ensurepip --altinstall >/dev/null
    pip=("$bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
    "${pip[@]}" --constraint "$root/requirements.lock" torch==2.13.0 transformers
    # In a folder apart: torchvision cannot be imported beside a CPU build as it is,
    # and transformers would try to.
    [[ -d $root/.venv/timm ]] ||
      "${pip[@]}" --no-deps --target "$root/.venv/timm" timm==1.0.32 torchvision==0.28.0
    exit
    ;;
  docs)
    install docs --group docs
    cd "$root"
    # The pages keep their places in the tree, so one link serves it and the site.
    rm -rf build/pages
    mkdir -p build/pages
    tar -cf - README.md CHANGELOG.md LICENSE docs examples/*.py \
      experiments/jaxuq_studies/data/*/README.md experiments/jaxuq_studies/models/hub.py |
      tar -xf - -C build/pages
    PATH=$bin:$PATH "$bin/zensical" build --clean --strict
    echo "Open $root/site/index.html"
    exit
    ;;
  lock)
    get_uv
    cd "$root"
    exec "$uv" pip compile --quiet --universal --python-version 3.11 --no-annotate \
      --custom-compile-command './launch.sh lock' pyproject.toml --all-extras \
      --group dev --group docs --output-file requirements.lock "${@:2}"
    ;;
esac

install run --editable .
with_banking='^stream.*[ =,](banking|all)[ ,]'  # The other streams need no model.
if [[ ${1:-} == compare || ${1:-} == facts || "$* " =~ $with_banking ]]; then
  install pretrained --editable '.[pretrained]'
fi
if [[ $* == *tfds:* ]]; then
  install tfds --editable '.[tfds]'
fi
if [[ ${1:-} == regression ]]; then
  install tables --editable '.[tables]'
fi
if [[ ${1:--} == -* ]]; then
  exec "$bin/python" "$root/experiments/run.py" "$@"
fi
exec "$bin/jaxuq" "$@"
