"""The CPU kernels: LLVM IR generated from Python, which XLA calls from inside a jitted function."""
