name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 60
    strategy:
      matrix:
        # The second gives the abi3 wheel, which serves every later Python.
        python: [cp311-cp311, cp312-cp312]
    steps:
      - uses: actions/checkout@v4
      - run: echo /opt/python/${{ matrix.python }}/bin >> "$GITHUB_PATH"
      - run: git config --global --add safe.directory '*'
      - run: make check-install ARGS=wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
