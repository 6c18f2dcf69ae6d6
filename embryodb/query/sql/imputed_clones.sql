-- A sequenced gene along the lineage: for each mapped time, its mean over the descendants of each earlier cell.
-- Columns: specimen, cell, name, generation, time, gene, n_cells, mean, least, greatest.
CREATE OR REPLACE TEMP MACRO imputed_clones(specimen, gene) AS TABLE
WITH asked AS (SELECT specimen::VARCHAR AS _specimen, gene::VARCHAR AS _gene, _specimen_fault(specimen) AS _fault),
spelled AS MATERIALIZED (
    SELECT CASE WHEN count(DISTINCT g.gene) = 1 THEN min(g.gene) ELSE min(g.gene) FILTER (g.gene = _gene) END AS spelling
    FROM _stored_scrna_genes(specimen) g, asked WHERE lower(g.gene) = lower(_gene)
),
checked AS MATERIALIZED (
    SELECT coalesce(_fault, CASE WHEN spelling IS NULL THEN concat(
        'No gene ''', _gene, ''' is imputed in ''', _specimen, '''. Check its name and letter case, or run embryodb map-scrna.'
    ) END) AS fault
    FROM asked, spelled
),
imputed AS MATERIALIZED (
    FROM imputed_expression i
    WHERE i.specimen = (SELECT _specimen FROM asked) AND i.gene = (SELECT spelling FROM spelled)
)
FROM (
    SELECT c.specimen, c.cell, c.name, c.generation, i.time, i.gene, count(*) AS n_cells,
        avg(i.value) AS mean, min(i.value) AS least, max(i.value) AS greatest
    FROM _cells(specimen) c JOIN imputed i ON i.cell >= c.cell AND i.cell < c.subtree_end
    GROUP BY ALL
    UNION ALL BY NAME FROM _refuse('checked')
) OFFSET 0;
