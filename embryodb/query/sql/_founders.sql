-- The founder of each `cell` of a CTE: the nearest cell at or above it in a list of names or numbers. The default is the
-- figures': the first of generations 0 to 3 with four clones, not counting tracks that never divide beside those that
-- do. Where that is generation 0, or there is none, every root is one. A name that means no one cell gives a fault.
CREATE OR REPLACE TEMP MACRO _founders(of_specimen, chosen, cells_name) AS TABLE
WITH asked AS (SELECT chosen IS NULL AS _default),
forest AS MATERIALIZED (
    SELECT c.cell, c.subtree_end, c.generation, c.subtree_end > c.cell + 1 AS divides
    FROM _stored_cells(of_specimen) c, asked WHERE _default AND c.generation <= 3
),
usual AS (
    SELECT coalesce(min(g.generation), 0) AS generation, arg_min(g.dividing, g.generation) AS dividing
    FROM (SELECT f.generation, count(*) AS tracks, count_if(f.divides) AS dividing FROM forest f GROUP BY ALL) g
    WHERE if(g.dividing <= 1, g.tracks, g.dividing) >= 4
),
tops AS MATERIALIZED (
    SELECT top.cell, top.subtree_end, top.fault
    FROM (SELECT unnest(chosen) AS _one) wanted, _cell(of_specimen, wanted._one) top
    UNION ALL
    SELECT f.cell, f.subtree_end, NULL FROM forest f JOIN usual u ON u.generation = f.generation
    WHERE u.generation = 0 OR u.dividing <= 1 OR f.divides
)
SELECT clone.cell, max(clone.founder) AS founder, NULL::VARCHAR AS fault
FROM (SELECT unnest(range(tops.cell, tops.subtree_end))::INTEGER AS cell, tops.cell AS founder FROM tops) clone
SEMI JOIN query_table(cells_name) wanted ON wanted.cell = clone.cell GROUP BY clone.cell
UNION ALL
SELECT NULL, NULL, tops.fault FROM tops WHERE tops.fault IS NOT NULL;
