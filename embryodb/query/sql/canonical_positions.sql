-- Each canonical cell in each frame: its `time`, mean position, covariance between embryos (`cov_xx` to `cov_zz`),
-- `n_embryos`, `presence`, and nuclear `volume` and `cell_volume`.
CREATE OR REPLACE TEMP VIEW canonical_positions AS
SELECT p.specimen, p.cell, p.frame, n.time, n.x, n.y, n.z, p.* EXCLUDE (specimen, cell, frame), n.volume
FROM _stored_canonical_positions() p
JOIN _stored_nuclei() n ON n.specimen = p.specimen AND n.cell = p.cell AND n.frame = p.frame;
