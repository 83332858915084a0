"""Many runs at once: grids, races, and watching a training run."""
