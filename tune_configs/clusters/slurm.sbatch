#!/usr/bin/env bash
# sbatch slurm.sbatch alpha-beta --out /shared/runs/alpha-beta --set source=... --set target=...
# Submit from a shared folder, with archferry's environment active. A requeued job resumes.
#SBATCH --job-name=archferry
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@60
set -euo pipefail

# Ray listens on the cluster's network, so each job has a token of its own.
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID

# Slurm runs this script on the first node. Jobs that share that node need different ports.
head=$SLURMD_NODENAME
port=$((20000 + SLURM_JOB_ID % 10000))
node=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
      --min-worker-port=0 --max-worker-port=0)
step=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK")

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --head --port="$port" --include-dashboard=false "${node[@]}" &
timeout 300 bash -c "until ray health-check --address=$head:$port 2>/dev/null; do sleep 2; done"
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
        ray start --address="$head:$port" "${node[@]}" &
fi

# The sweep sizes itself to the nodes that it finds, and checks that each sees the data.
timeout 300 python - "$head:$port" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
ray.init(sys.argv[1], logging_level="error")
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

# With exec, Slurm's SIGTERM reaches the sweep. Slurm ends Ray's steps when the sweep exits.
exec archferry sweep "$@" --address "$head:$port"
