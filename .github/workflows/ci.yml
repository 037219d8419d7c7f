name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # The tests use userfaultfd, io_uring and namespaces, which Docker denies by default, and they
      # leave orphans for an init process to reap.
      options: --privileged --init --shm-size 2g
    steps:
      # Without git, the checkout would be no repository, and .ci/run clones it.
      - run: |
          apt-get -qq update
          apt-get -qq install --no-install-recommends ca-certificates git procps
          git config --system --add safe.directory '*'
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
