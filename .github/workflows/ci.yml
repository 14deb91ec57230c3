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
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # Ubuntu 24.04 gives an ordinary user a user namespace with no capabilities in it.
      - name: Allow unprivileged user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # As root, so that each sandbox test runs both as root and as an ordinary user.
      - name: Lint, type-check and test
        run: sudo bash .ci/run
