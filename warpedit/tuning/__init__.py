"""Base training, the session loop, the frozen-prefix cache and metrics."""
