"""Finding what goes wrong or is slow. Only the command line and the benchmarks use this."""
