name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.15"]
    env:
      # The public data sets may not be redistributed. Set this repository variable to their folder
      # on the runner, and the tests that need them become compulsory.
      POPEST_DATA: ${{ vars.POPEST_DATA || '../shared/data' }}
      POPEST_REQUIRE_DATA: ${{ vars.POPEST_DATA }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: bash .ci/run
