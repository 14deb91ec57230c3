name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    # The list of CPython's tests that differ inside is for Debian 12's Python. The container is privileged
    # because a default one refuses namespaces and masks parts of /proc.
    container:
      image: debian:12
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The runner's kernel gives an ordinary user a user namespace with no capabilities in it.
      - name: Allow unprivileged user namespaces
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - name: Lint, type-check and test
        run: bash .ci/run
