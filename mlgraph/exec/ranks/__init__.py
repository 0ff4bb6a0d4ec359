"""The processes of a job, and how they keep in step. Only `mpi.py` imports mpi4py."""
