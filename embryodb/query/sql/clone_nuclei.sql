-- The rows of `nuclei` for a cell (a name or a number) and for all below it.
CREATE OR REPLACE TEMP MACRO clone_nuclei(specimen, cell) AS TABLE
-- With a list of cells, many clones at once are a hash join, where ranges would pair every row with every clone.
WITH top AS MATERIALIZED (FROM _cell(specimen, cell))
FROM (
    SELECT n.* FROM _nuclei(specimen) n
    WHERE n.cell IN (SELECT unnest(range(top.cell, top.subtree_end)) FROM top)
    UNION ALL BY NAME FROM _refuse('top')
) found ORDER BY found.cell, found.frame OFFSET 0;
