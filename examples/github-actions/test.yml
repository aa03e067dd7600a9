# Tests a published release on self-hosted runners, which have rockrun and are labelled with their GPU family.
name: Test a release
on:
  workflow_dispatch:
    inputs:
      families: { description: GPU families, default: '["gfx94X", "gfx110X"]' }
      version: { description: The release's tag or hash, required: true }
      tests: { description: "A -k expression, such as: hipcub or rocprim" }
env:
  ROCKRUN_REGISTRY: ${{ vars.ROCKRUN_REGISTRY }}
  ROCKRUN_TOKEN: ${{ secrets.ROCKRUN_TOKEN }}
  VERSION: ${{ inputs.version }}
  TESTS: ${{ inputs.tests }}
jobs:
  test:
    strategy:
      fail-fast: false
      matrix: { family: "${{ fromJSON(inputs.families) }}", shard: [1, 2, 3, 4] }
    runs-on: ${{ matrix.family }}
    env: { GROUP: "${{ github.run_id }}-${{ matrix.family }}" }
    steps:
      - run: rockrun "$VERSION" ${TESTS:+-k "$TESTS"} --shard ${{ matrix.shard }}/4 --group "$GROUP" --publish
  merge:
    needs: test
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix: { family: "${{ fromJSON(inputs.families) }}" }
    runs-on: self-hosted
    env: { GROUP: "${{ github.run_id }}-${{ matrix.family }}" }
    steps:
      - run: rockrun merge --group "$GROUP" --publish --html report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: "report-${{ matrix.family }}", path: report.html }
