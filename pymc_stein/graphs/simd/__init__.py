"""Compile elementwise graphs into SIMD loops with LLVM."""
