-- The rows of `cells` above a cell, from its root down to its mother. `cell` is a name or a number.
CREATE OR REPLACE TEMP MACRO ancestors(specimen, cell) AS TABLE
WITH low AS MATERIALIZED (FROM _cell(specimen, cell))
FROM (
    SELECT c.* FROM _cells(specimen) c
    JOIN low ON c.root = low.root AND c.cell < low.cell AND c.subtree_end > low.cell
    UNION ALL BY NAME FROM _refuse('low')
) found ORDER BY found.cell OFFSET 0;
