#!/usr/bin/env bash
# Installs the project, then runs a notebook or the checks. It is safe to run again.
# This script must keep working with bash 3.2, which macOS ships.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

usage() {
  cat <<'TEXT'
usage: ./setup_env.sh                  install everything (into .venv, except on Colab and Kaggle)
       ./setup_env.sh run [ARG...]     then run a notebook, by default cnn_pytorch_xla (see `kit run --help`)
       ./setup_env.sh test [ARG...]    then run lint, types and all but the slow tests; ARGs go to pytest
       ./setup_env.sh test --quick     the same, but only the quick tests
       ./setup_env.sh test --all       the same, with the slow tests too
       ./setup_env.sh platforms [...]  test under Colab's and Kaggle's package versions (see its --help)
Set PYTHON to choose the interpreter.
TEXT
}

fail() {
  echo "setup_env.sh: $*" >&2
  exit 1
}

is_supported() {
  "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

find_python() {
  local candidate candidates=(python3 python3.13 python3.12 python3.11 python) seen=""
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if is_supported "$candidate"; then
      echo "$candidate"
      return
    fi
    [[ -n $seen ]] || seen=$("$candidate" --version 2>&1) || seen=""
  done
  fail "Python 3.11, 3.12 or 3.13 is needed, and ${seen:-no Python} was found." \
    "Install one, or name it: PYTHON=/path/to/python3.12 ./setup_env.sh"
}

# Prints kaggle, colab or local. If Python is too old to import kit, the machine counts as local.
detect_platform() {
  (cd "$root" && "${PYTHON:-python3}" -c \
    'from kit.runtime.platforms import detect_platform; print(detect_platform().name)' 2>/dev/null) || echo local
}

# Creates .venv unless a working one exists, and sets $python and $uv.
make_venv() {
  python=$venv/bin/python
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    local base
    base=$(find_python)
    echo "Creating .venv with $("$base" --version)"
    "$base" -m venv --clear "$venv" ||
      fail "$base cannot create a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv"
  fi
  is_supported "$python" || fail ".venv holds $("$python" --version 2>&1). Delete that folder and run this again."
  if ! uv=$(PATH=$venv/bin:$PATH command -v uv); then
    "$python" -m pip install --quiet uv || fail "pip cannot install uv. Check the network, then run this again."
    uv=$venv/bin/uv
  fi
}

set_up_locally() {
  [[ $(uname -sm) != "Darwin x86_64" ]] ||
    fail "PyTorch has no current build for Intel Macs. Use Colab or Kaggle: see docs/notebooks.md."
  local stamp=$venv/.installed wanted
  wanted="$root $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"
  make_venv
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing requirements.txt into .venv (several GB the first time)"
    # If uv fails, try pip. It is slower, but it reads pip.conf, which may name a mirror or a proxy.
    (cd "$root" && { "$uv" pip install --python "$python" -r requirements.txt -e . ||
      "$python" -m pip install -r requirements.txt -e .; }) ||
      fail "The install failed; the reason is above. Running this again continues it."
    echo "$wanted" >"$stamp"
  fi
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "torch_xla has no wheel for $(uname -sm). All the rest is installed; PyTorch runs without XLA here."
  fi
}

set_up_hosted() {
  python=${PYTHON:-python3}
  echo "On $platform: no .venv is made, and the installed packages keep their versions."
  local extras=port,run
  [[ $action != test ]] || extras+=,dev
  (cd "$root" && "$python" -m pip install --quiet --retries 1 -e ".[$extras]" \
    --constraint <("$python" -m pip list --format=freeze --exclude tpu-notebook-kit)) ||
    fail "pip could not install the kit; the reason is above. On Kaggle, turn the internet on in the settings."
  "$python" -m kit setup torch
  "$python" -m kit setup keras
}

names_a_notebook() {
  while (($#)); do
    case $1 in
      --) return 1 ;;
      --device | --cores | --max-steps | --report | --set | --then) (($# == 1)) || shift ;;
      -*) ;;
      *) return 0 ;;
    esac
    shift
  done
  return 1
}

run_checks() {
  cd "$root"
  # The tests start hundreds of processes. Without cached bytecode, each would compile torch or Keras again.
  unset PYTHONDONTWRITEBYTECODE
  "$python" -m ruff check
  "$python" -m ruff format --check
  "$python" -m mypy
  "$python" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'
  # The notebooks' stored outputs come from the pinned versions. Colab and Kaggle have other versions, so
  # there the outputs are not compared, and only the assertions in notebooks/checks apply.
  local nbval=--nbval
  [[ $platform == local ]] || nbval=--nbval-lax
  # A notebook's cells share a kernel, so each file stays on one worker.
  # tests/selection.py adds the options --quick and --all to pytest.
  "$python" -m pytest "$nbval" -n 2 --dist loadfile "$@"
}

action=${1:-install}
(($# == 0)) || shift
case $action in
  install | run | test) ;;
  platforms)
    make_venv
    UV=$uv exec "$python" "$root/tools/platforms/check.py" "$@"
    ;;
  -h | --help | help)
    usage
    exit
    ;;
  *)
    echo "setup_env.sh: unknown command '$action'" >&2
    usage >&2
    exit 2
    ;;
esac

platform=$(detect_platform)
if [[ $platform == local ]]; then set_up_locally; else set_up_hosted; fi

case $action in
  install)
    [[ $platform != local ]] || echo "For the kit command in this shell: source .venv/bin/activate"
    echo "Ready. Next: ./setup_env.sh run"
    ;;
  run)
    names_a_notebook "$@" || set -- cnn_pytorch_xla "$@"
    exec "$python" -m kit run "$@"
    ;;
  test) run_checks "$@" ;;
esac
