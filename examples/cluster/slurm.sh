#!/usr/bin/env bash
# Submits a suite to Slurm as an array of shards, and a job that merges them into OUT/all.
# The same command again does only what is missing. Site options come from SBATCH_* variables:
#
#   SBATCH_PARTITION=gpu SBATCH_GRES=gpu:1 SBATCH_TIMELIMIT=4:00:00 ./slurm.sh suite.toml runs/big 8 --limit 500
#
# The nodes must see `injectbench` on PATH, the working directory, the suite and OUT.
set -euo pipefail

if [[ $# -lt 3 || ! $3 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 SUITE OUT SHARDS [run flags...]" >&2
  exit 2
fi
suite=$1 out=$2 shards=$3
shift 3

mkdir -p "$out/logs"
logs=${out//%/%%}/logs # Slurm expands % in a log's name.

# Values travel as arguments, so that no shell reads them twice.
# With exec, the SIGTERM of a requeue, a time limit or scancel reaches injectbench itself.
array=$(sbatch --parsable --job-name=injectbench --array="1-$shards" --requeue \
  --output="$logs/shard-%a.log" --open-mode=append /dev/stdin "$suite" "$out" "$shards" "$@" <<'JOB'
#!/bin/sh
suite=$1 out=$2 shards=$3
shift 3
exec injectbench run "$suite" --shard "$SLURM_ARRAY_TASK_ID/$shards" --out "$out/shard-$SLURM_ARRAY_TASK_ID" "$@"
JOB
)
array=${array%%;*} # A cluster's name may follow the number.

# The merge needs no GPU. With afterany it also runs after a failed shard, and names it.
unset SBATCH_GRES "${!SBATCH_GPU@}" SBATCH_MEM_PER_GPU SBATCH_CPUS_PER_GPU
merge=$(sbatch --parsable --job-name=injectbench-merge --dependency="afterany:$array" \
  --output="$logs/merge.log" /dev/stdin "$out" <<'JOB'
#!/bin/sh
exec injectbench merge "$1"/shard-* --out "$1/all"
JOB
)

echo "Shards: job $array. Merge: job ${merge%%;*}, whose table will be in $out/logs/merge.log"
