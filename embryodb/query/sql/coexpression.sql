-- The cells in which any of a list of genes is on. `probability` is that all are, taking genes to be independent.
-- Columns: specimen, cell, name, nucleus, frame, time, genes_on (a list), all_on, probability.
CREATE OR REPLACE TEMP MACRO coexpression(specimen, genes, time) AS TABLE
WITH wanted AS MATERIALIZED (
    SELECT _spelling(_gene) AS _gene, _gene_fault(specimen, _gene) AS fault
    FROM (SELECT unnest(try_cast(genes AS VARCHAR[])) AS _gene)
    UNION ALL SELECT NULL, 'Give coexpression a list of genes, such as [''pax6'', ''otx''].'
    WHERE coalesce(len(try_cast(genes AS VARCHAR[])), 0) = 0
), now AS MATERIALIZED (FROM nuclei_at(specimen, time)),
spans AS (FROM _stored_expression_spans(specimen)),
states AS MATERIALIZED (
    SELECT n.specimen, n.cell, n.name, n.nucleus, n.frame, n.time, s.gene, s.state, s.probability, s.evidence
    FROM now n JOIN spans s ON s.cell = n.cell AND n.frame BETWEEN s.first_frame AND s.last_frame
    WHERE s.gene IN (SELECT _gene FROM wanted)
), unknown AS (SELECT _dispute_fault(s) AS fault FROM states s GROUP BY s.gene)
FROM (
    SELECT s.specimen, s.cell, s.name, s.nucleus, s.frame, s.time,
        list(s.gene ORDER BY s.gene) FILTER (s.state = 1) AS genes_on, min(s.state) = 1 AS all_on,
        product(s.probability) AS probability
    FROM states s GROUP BY ALL HAVING max(s.state) = 1
    UNION ALL BY NAME FROM _refuse('wanted')
    UNION ALL BY NAME FROM _refuse('unknown')
) found ORDER BY found.cell OFFSET 0;
