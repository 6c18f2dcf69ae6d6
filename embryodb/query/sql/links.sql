-- A nucleus is linked from the one before it in its cell, or from the last one of the mother.
CREATE OR REPLACE TEMP VIEW links AS
FROM (
    SELECT specimen, lag(nucleus) OVER (PARTITION BY specimen, cell ORDER BY frame) AS source,
        nucleus AS target, coalesce(link_probability, 1) AS probability
    FROM _stored_nuclei()
) WHERE source IS NOT NULL
UNION ALL
SELECT c.specimen, earlier.nucleus, later.nucleus, coalesce(later.link_probability, 1)
FROM _stored_cells() c
JOIN _stored_cells() p ON p.specimen = c.specimen AND p.cell = c.parent
JOIN _stored_nuclei() earlier
    ON earlier.specimen = p.specimen AND earlier.cell = p.cell AND earlier.frame = p.last_frame
JOIN _stored_nuclei() later
    ON later.specimen = c.specimen AND later.cell = c.cell AND later.frame = c.first_frame;
