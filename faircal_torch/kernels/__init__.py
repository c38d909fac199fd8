"""The scoring paths: `reference` (torch), `cpu` (numba) and `cuda` (Triton)."""
