"""Other packages' environments as `Env`s."""
