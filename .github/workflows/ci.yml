name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # ci/install-check has pip clone this checkout
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15" # for ci/install-check
      # The last version that is set up becomes `python3`.
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: ci/all
