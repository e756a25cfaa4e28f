#!/bin/bash
# sbatch deploy/dshift.sbatch JOB.toml, with dshift on PATH.
# This job is the driver. With a [cluster.slurm] section it submits its own worker jobs;
# without one, the workers share this allocation, so ask for more CPUs and memory.
#SBATCH --job-name=dshift
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=06:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --output=dshift-%j.log

# exec, so that Slurm's SIGTERM reaches dshift, which then cancels its worker jobs.
exec dshift run "${1:?give the job file}" --log-format json
