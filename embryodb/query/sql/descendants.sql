-- The rows of `cells` below a cell, without the cell itself. `cell` is a name or a number.
CREATE OR REPLACE TEMP MACRO descendants(specimen, cell) AS TABLE
WITH top AS MATERIALIZED (FROM _cell(specimen, cell))
FROM (
    SELECT c.* FROM _cells(specimen) c
    WHERE c.cell IN (SELECT unnest(range(top.cell + 1, top.subtree_end)) FROM top)
    UNION ALL BY NAME FROM _refuse('top')
) found ORDER BY found.cell OFFSET 0;
