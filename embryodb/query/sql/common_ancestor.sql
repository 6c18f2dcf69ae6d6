-- The row of `cells` for the last cell whose clone holds both `a` and `b` (names or numbers), which may be one of
-- them. No row if their roots differ.
CREATE OR REPLACE TEMP MACRO common_ancestor(specimen, a, b) AS TABLE
WITH one AS (FROM _cell(specimen, a)), two AS (FROM _cell(specimen, b)),
pair AS MATERIALIZED (
    SELECT one.root, least(one.cell, two.cell) AS low, greatest(one.cell, two.cell) AS high,
        coalesce(one.fault, two.fault) AS fault
    FROM one, two
)
FROM (
    (
        SELECT c.* FROM _cells(specimen) c
        JOIN pair ON c.root = pair.root AND c.cell <= pair.low AND c.subtree_end > pair.high
        ORDER BY c.cell DESC LIMIT 1
    )
    UNION ALL BY NAME FROM _refuse('pair')
) OFFSET 0;
