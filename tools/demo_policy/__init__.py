"""Training the bundled demo policy."""
