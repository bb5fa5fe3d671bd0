#!/bin/bash
# Trains until the run is finished, however many time limits that takes:
#   sbatch examples/train.sbatch run.toml runs/name
# Options given to sbatch override those below. primus-rt must be on the PATH.
#SBATCH --job-name=primus-rt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
# Slurm's defaults are one core for each rank and little memory. A save keeps a copy of each rank's state on its host.
#SBATCH --cpus-per-task=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# The ranks get this signal five minutes before the limit, or up to a minute sooner. Allow for two steps and two saves.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[ $# = 2 ] || { echo "usage: sbatch train.sbatch CONFIG OUTPUT_DIR" >&2; exit 2; }
config=$1
output=$2

# NCCL pins its buffers, and Slurm passes on the limit of the shell that submitted the job.
ulimit -l "$(ulimit -Hl)"

# A failure ends the script here, so that a fault which would come again is not requeued for ever.
# Some versions of srun do not inherit --cpus-per-task. Ranks must be numbered host by host, and see all their host's GPUs.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" --distribution=block --gpu-bind=none \
    primus-rt --config "$config" --set "output.dir='''$output'''"

if grep -q '"stopped"' "$output/status.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
