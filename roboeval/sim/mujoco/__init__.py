"""MuJoCo itself: tasks, their simulation, and drawing them."""
