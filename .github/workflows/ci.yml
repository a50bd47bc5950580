name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", pins: "torch==2.9.0 lightning==2.6.0 tensorboard==2.21.0" }
          - { python: "3.13", pins: "torch" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m venv .venv && .venv/bin/pip install --no-cache-dir ${{ matrix.pins }}
      - run: bash .ci/run
