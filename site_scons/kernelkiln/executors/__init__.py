"""Running the pool's jobs: as local processes or through Slurm, each under a worker."""
