"""Why a job does not get its GPUs, and what would change that."""
