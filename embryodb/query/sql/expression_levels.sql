-- How much of a gene each nucleus has, after `express`. `level` is the mean over embryos: linear, less the
-- background, and in the units of a replicate of average brightness. `se` is the standard error of that mean,
-- `spread` the SD between embryos, and `sd` the two together: how far one more embryo is expected to lie from `level`.
-- `n_embryos` measured the cell; where it is 0, the level follows from relatives.
CREATE OR REPLACE TEMP VIEW expression_levels AS FROM _levels();
