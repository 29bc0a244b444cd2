"""The GPU-hours that allocations have held and used."""
