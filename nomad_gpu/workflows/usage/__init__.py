"""GPU-hours for `usage`, from Prometheus or from Nomad itself."""
