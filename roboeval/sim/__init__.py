"""Environments, their cameras, and videos drawn from recorded states."""
