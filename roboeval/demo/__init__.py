"""The bundled checkpoints and the network they belong to."""
