"""Cases with known truth, scores and slow references, shared by the tests, the benchmarks and the recipes."""
