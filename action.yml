name: kernelkiln
description: Runs a build within the runner's memory, with one cache for its CUDA, HIP, C and C++ files
inputs:
  run:
    description: The build's own command, for bash.
    required: true
  remote-cache:
    description: A shared store, such as s3://bucket/folder. Without one, GitHub's own cache is used.
  cache-key:
    description: Any text. Jobs with the same one share GitHub's cache. By default, each cell of a job's matrix has its own.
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
    # A key may hold no comma, and is looked up by its start. So it is a digest.
    - name: Key
      id: key
      shell: bash
      env:
        CACHE_KEY: ${{ inputs.cache-key }}
        MATRIX: ${{ toJSON(matrix) }}
      run: |
        digest=$(printf '%s\n' "$RUNNER_ARCH" "${CACHE_KEY:-$GITHUB_WORKFLOW $GITHUB_JOB $MATRIX}" | sha256sum)
        echo "start=kernelkiln-${digest::32}-" >> "$GITHUB_OUTPUT"
        echo "end=$GITHUB_RUN_ID-$(date +%s%N)" >> "$GITHUB_OUTPUT"
        echo "folder=${KERNELKILN_CACHE:-$RUNNER_TEMP/kernelkiln-cache}" >> "$GITHUB_OUTPUT"
    - id: restored
      if: ${{ !inputs.remote-cache }}
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.key.outputs.folder }}
        key: ${{ steps.key.outputs.start }}${{ steps.key.outputs.end }}
        restore-keys: ${{ steps.key.outputs.start }}
    - name: Build
      shell: bash
      env:
        KILN_INPUT_RUN: ${{ inputs.run }}
        KILN_INPUT_REMOTE: ${{ inputs.remote-cache }}
        KILN_INPUT_SHARD: ${{ inputs.shard }}
        KILN_INPUT_DEADLINE: ${{ inputs.deadline }}
        KILN_INPUT_FOLDER: ${{ steps.key.outputs.folder }}
      run: |
        export -n "${!KILN_INPUT_@}"
        if [ -n "$KILN_INPUT_SHARD" ] && [ -z "$KILN_INPUT_REMOTE" ]; then
          echo "::error::shards share their work through remote-cache; set it"
          exit 2
        fi
        "$RUNNER_TEMP/kernelkiln/bin/kernelkiln" run "cache=$KILN_INPUT_FOLDER" "cache_size=${KERNELKILN_CACHE_SIZE:-5G}" \
          "remote_cache=$KILN_INPUT_REMOTE" "shard=$KILN_INPUT_SHARD" "deadline=$KILN_INPUT_DEADLINE" \
          -- bash -eo pipefail -c "$KILN_INPUT_RUN"
    # A build that its deadline has stopped must save its work too.
    - if: ${{ always() && steps.restored.outcome == 'success' }}
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.key.outputs.folder }}
        key: ${{ steps.restored.outputs.cache-primary-key }}
