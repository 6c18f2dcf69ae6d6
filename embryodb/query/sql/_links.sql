-- A nucleus is linked from the one before it in its cell, or from the last one of the mother.
CREATE OR REPLACE TEMP MACRO _links(of_specimen := NULL) AS TABLE
WITH n AS NOT MATERIALIZED (FROM _stored_nuclei(of_specimen)), tree AS NOT MATERIALIZED (FROM _stored_cells(of_specimen))
FROM (
    SELECT n.specimen, lag(n.nucleus) OVER (PARTITION BY n.specimen, n.cell ORDER BY n.frame) AS source,
        n.nucleus AS target, coalesce(n.link_probability, 1) AS probability
    FROM n
) inner_links WHERE inner_links.source IS NOT NULL
UNION ALL
SELECT c.specimen, earlier.nucleus, later.nucleus, coalesce(later.link_probability, 1)
FROM tree c
JOIN tree p ON p.specimen = c.specimen AND p.cell = c.parent
JOIN n earlier ON earlier.specimen = p.specimen AND earlier.cell = p.cell AND earlier.frame = p.last_frame
JOIN n later ON later.specimen = c.specimen AND later.cell = c.cell AND later.frame = c.first_frame;
