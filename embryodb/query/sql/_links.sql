-- A nucleus is linked from the one before it in its cell, or from the last one of the mother.
CREATE OR REPLACE TEMP MACRO _links(of_specimen := NULL) AS TABLE
WITH chains AS (
    SELECT n.specimen, n.cell, n.nucleus, n.link_probability,
        lag(n.nucleus) OVER (PARTITION BY n.specimen, n.cell ORDER BY n.frame) AS before
    FROM _stored_nuclei(of_specimen) n
), ends AS (
    SELECT n.specimen, n.cell, arg_max(n.nucleus, n.frame) AS last FROM _stored_nuclei(of_specimen) n GROUP BY ALL
), mothers AS (
    SELECT c.specimen, c.cell, ends.last
    FROM _stored_cells(of_specimen) c LEFT JOIN ends ON ends.specimen = c.specimen AND ends.cell = c.parent
)
SELECT n.specimen, coalesce(n.before, m.last) AS source, n.nucleus AS target,
    coalesce(n.link_probability, 1) AS probability
FROM chains n LEFT JOIN mothers m ON m.specimen = n.specimen AND m.cell = n.cell
WHERE coalesce(n.before, m.last) IS NOT NULL;
