#!/bin/bash
# Runs a file job on one node, with a worker for each of the GPUs that Slurm gives it:
#
#   sbatch deploy/slurm.sbatch reviews.csv -o vectors.parquet --column text
#
# The arguments are those of `batchwell run`. Activate Batchwell's environment first. A job that
# runs out of time queues itself again, and goes on from its checkpoint.
#SBATCH --job-name=batchwell
#SBATCH --nodes=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

for flag; do
    if [[ $flag = --restart ]]; then
        echo "Leave out $flag: each time the job was queued again, it would start over." >&2
        exit 2
    fi
done

is_out_of_time=false
batchwell run --private "$@" &
job=$!
trap 'is_out_of_time=true; kill $job' USR1
trap 'kill $job' TERM

# A signal ends `wait` early, and the next one gives the job's own status.
while kill -0 $job 2>/dev/null; do wait $job; done
wait $job
status=$?
if $is_out_of_time && ((status == 130 || status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
