-- Each canonical cell's `name`, the `n_embryos` that have it, its `presence`, and the mean and SD of its birth time,
-- division time and cycle length, in canonical time.
CREATE OR REPLACE TEMP VIEW canonical_cells AS
SELECT k.specimen, k.cell, c.name, k.* EXCLUDE (specimen, cell)
FROM _stored_canonical_cells() k JOIN _cells() c ON c.specimen = k.specimen AND c.cell = k.cell
ORDER BY k.specimen, k.cell;
