-- Each sequenced cell's posterior over the cells of the specimen, which sums to 1 for each mapping (`frame`).
-- Columns: specimen, frame, barcode, cell, name, rank (1 for the likeliest), probability.
CREATE OR REPLACE TEMP VIEW scrna_positions AS
SELECT s.specimen, s.frame, s.barcode, p.cell, c.name, p.rank, p.probability
FROM (
    SELECT specimen, frame, profile, unnest(cells) AS cell, generate_subscripts(cells, 1)::INTEGER AS rank,
        unnest(probabilities) AS probability
    FROM _stored_scrna_posteriors()
) p
JOIN _cells() c ON c.specimen = p.specimen AND c.cell = p.cell
JOIN _stored_scrna_cells() s ON s.specimen = p.specimen AND s.frame = p.frame AND s.profile = p.profile;
