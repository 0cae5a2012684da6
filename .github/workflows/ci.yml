name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      # pip prefers this index's CPU build of torch to PyPI's, which brings several GB of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # tests/release/test_upgrade.py builds release 0.1 from history, and skips without it.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The tests between network namespaces need root. Without sudo they would be skipped.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
