"""One plain PyTorch version of each op, shared by the tests and the benchmarks."""
