"""The tuned CUDA path. `choose_kernels` uses it only where it agrees with the plain one."""
