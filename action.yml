name: kernelkiln
description: Runs a build within the runner's memory, with one cache for its CUDA, HIP, C and C++ files
inputs:
  run:
    description: The build's own command, for bash.
    required: true
  remote-cache:
    description: A shared store, such as s3://bucket/folder. Without one, GitHub's own cache is used.
  shard:
    description: Compile only this share, such as 2/8. It needs remote-cache.
  deadline:
    description: Start no compile that cannot end within this time, such as 5h. The step then fails with status 75.

runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/kernelkiln"
        "$RUNNER_TEMP/kernelkiln/bin/pip" install -q "$GITHUB_ACTION_PATH"
    - id: restored
      if: ${{ !inputs.remote-cache }}
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/kernelkiln-cache
        key: kernelkiln-${{ github.job }}-${{ strategy.job-index }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: kernelkiln-${{ github.job }}-${{ strategy.job-index }}-
    - name: Build
      shell: bash
      env:
        COMMAND: ${{ inputs.run }}
        REMOTE: ${{ inputs.remote-cache }}
        SHARD: ${{ inputs.shard }}
        DEADLINE: ${{ inputs.deadline }}
      run: |
        if [ -n "$SHARD" ] && [ -z "$REMOTE" ]; then echo "::error::shards share their work through remote-cache; set it"; exit 2; fi
        export KERNELKILN_CACHE="$RUNNER_TEMP/kernelkiln-cache" KERNELKILN_CACHE_SIZE="${KERNELKILN_CACHE_SIZE:-5G}"
        "$RUNNER_TEMP/kernelkiln/bin/kernelkiln" run "remote_cache=$REMOTE" "shard=$SHARD" "deadline=$DEADLINE" -- bash -eo pipefail -c "$COMMAND"
    # A build that its deadline has stopped must save its work too.
    - if: ${{ always() && steps.restored.outcome == 'success' }}
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/kernelkiln-cache
        key: ${{ steps.restored.outputs.cache-primary-key }}
