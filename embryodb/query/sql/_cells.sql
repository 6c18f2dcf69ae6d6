-- Cells with their best-known names: curated, else stored, else the likeliest from a match.
CREATE OR REPLACE TEMP MACRO _cells(of_specimen := NULL) AS TABLE
WITH later AS (
    SELECT n.specimen, n.cell,
        any_value(n.name) FILTER (n.target IS NULL) AS curated,
        arg_min(n.name, (-n.probability, n.name)) AS matched
    FROM _stored_cell_names(of_specimen) n GROUP BY ALL
)
SELECT c.* REPLACE (
    coalesce(later.curated, c.name, c.given_name, later.matched) AS name,
    coalesce(later.curated, c.given_name) AS given_name)
FROM _stored_cells(of_specimen) c LEFT JOIN later ON later.specimen = c.specimen AND later.cell = c.cell;
