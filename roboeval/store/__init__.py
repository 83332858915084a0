"""Run folders: their layout, their files, and reading them back."""
