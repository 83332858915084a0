"""The built-in task: one arm hands a cube to another."""
