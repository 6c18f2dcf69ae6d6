-- The nuclei of a cell and of all below it. A list of cells lets DuckDB skip row groups, where a range does not.
CREATE OR REPLACE TEMP MACRO clone_nuclei(specimen, cell) AS TABLE
WITH top AS MATERIALIZED (FROM _cell(specimen, cell))
FROM (
    SELECT n.* FROM _nuclei(specimen) n
    WHERE n.cell IN (SELECT unnest(range(top.cell, top.subtree_end)) FROM top)
    UNION ALL BY NAME FROM _refuse('top')
) OFFSET 0;
