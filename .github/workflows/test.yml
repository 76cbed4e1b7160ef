name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15] # the second is arm64
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test
      - run: .venv/bin/jaxllm doctor
        if: ${{ !cancelled() }}

  # A hosted Mac's GPU is virtual. If a plugin fails on it, this shows the fall back to the CPU.
  metal:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { extra: jax-metal, os: macos-15 }
          - { extra: jax-mps, os: macos-15 }
          - { extra: jax-graft, os: macos-26 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[${{ matrix.extra }}]"
      - run: jaxllm doctor
