name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

# A standard runner guarantees 14 GB of free disk, and an environment with torch's CUDA build takes up to
# 11 GB. So each job builds one environment, keeps no download cache, and uses torch's CPU build where it can.
env:
  UV_NO_CACHE: "1"
  PIP_NO_CACHE_DIR: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The default tests
        if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: ./setup_env.sh test
      - name: All tests, including the slow ones
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: ./setup_env.sh test --all
      - run: ./setup_env.sh run

  # This job installs nothing, so it also shows that a fresh checkout can make a bundle.
  bundles:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          for notebook in notebooks/*.ipynb; do
            python3 -m kit bundle "$notebook" -o "upload/$(basename "$notebook")"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: bundles
          path: upload/
          if-no-files-found: error

  oldest-keras:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./setup_env.sh
      - run: .venv/bin/pip install --no-deps keras==3.12.0
      - run: .venv/bin/pytest tests/keras

  # This job runs weekly and on request, because it repeats the tests and notebooks for every platform.
  platforms:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: colab-gpu, python: "3.13" }
          - { platform: colab-tpu, python: "3.13" }
          - { platform: kaggle-gpu, python: "3.13" }
          - { platform: kaggle-tpu, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The GPU replicas keep the CUDA build, as the real images do. They take 8.4 GB.
      - name: Use torch's CPU build, as the TPU images do
        if: endsWith(matrix.platform, '-tpu')
        run: echo "UV_TORCH_BACKEND=cpu" >> "$GITHUB_ENV"
      - run: ./setup_env.sh platforms --on ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-${{ matrix.platform }}
          path: reports/
