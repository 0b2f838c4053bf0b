# One job for each possible cell of [tool.kernelkiln.matrix]. On runners with a GPU, drop --compile-only.
# The image is named, because CUDA before 13.2 cannot compile with the glibc of a newer one.
name: matrix
on: [push, pull_request]

permissions:
  contents: read

jobs:
  cells:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - id: list
        run: echo "matrix=$(kernelkiln matrix --json)" >> "$GITHUB_OUTPUT"

  cell:
    needs: cells
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.cells.outputs.matrix).include }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kernelkiln
          key: kiln-${{ matrix.cuda }}-${{ matrix.group }}-${{ github.sha }}
          restore-keys: kiln-${{ matrix.cuda }}-${{ matrix.group }}-
      - run: pip install '.[runtime]' pytest
      - run: nox -s "$SESSION" -- --compile-only
        env:
          SESSION: ${{ matrix.session }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.cuda }}-${{ matrix.group }}
          path: |
            build/matrix/results.json
            build/matrix/junit.xml
