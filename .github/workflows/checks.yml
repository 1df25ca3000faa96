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

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./setup_env.sh test
      - run: ./setup_env.sh run

  oldest-keras:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./setup_env.sh
      - run: .venv/bin/pip install --no-deps keras==3.12.0
      - run: .venv/bin/pytest tests/keras

  # Weekly and on request: each environment is several GB.
  platforms:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: kaggle-tpu, python: "3.12" }
          - { platform: colab-tpu, python: "3.13" }
          - { platform: colab-gpu, python: "3.13" }
          - { platform: colab-torch-2.14, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./setup_env.sh platforms --on ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-${{ matrix.platform }}
          path: reports/
