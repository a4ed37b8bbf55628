"""From Python to machine code: typed vectors, loops and memory as LLVM IR."""
