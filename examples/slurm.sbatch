#!/bin/bash
# sbatch examples/slurm.sbatch spec.yaml [key.path=value ...]
#
# Trains on all the nodes, and resumes from its checkpoint after preemption, a node's failure or the time limit.
# The spec's `output` must be on storage that the nodes share. docs/machines.md has the rest.

#SBATCH --job-name=zlaunch
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# One launcher a node, with all of its cores and memory. It starts a rank for each GPU.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
# Five minutes before the time limit, the launchers are asked for a checkpoint. Allow for the time that one takes.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Every part of the run gets these arguments, so each would start again.
if [[ " $* " == *" --restart "* ]]; then
    echo "With --restart, a requeued job would lose its work. Choose another output instead." >&2
    exit 2
fi

# Preemption may send SIGTERM to this script too. If it ended, SLURM would end the ranks before they have saved.
trap : TERM USR1

# Once a launcher has ended, the others get two minutes. A frozen one would else hold the nodes to the time limit.
srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=120 zlaunch train "$@"
status=$?

# SLURM itself requeues after preemption and after a node's failure, but not at the time limit.
if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
