"""Forward operators and their proximal solvers."""
