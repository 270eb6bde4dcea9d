"""Collecting on a Slurm cluster: `cluster` runs on the login node, and `task` on the others."""
