-- Each cell's founder: the nearest cell at or above it in a list of names or numbers. By default the founders are the
-- figures': the first of generations 0 to 3 with four clones, not counting tracks that never divide beside those that
-- do. Where that is generation 0, or there is none, every root is one. A name that means no one cell gives a fault.
CREATE OR REPLACE TEMP MACRO _founders(of_specimen, chosen) AS TABLE
WITH asked AS (SELECT chosen IS NULL AS _default),
forest AS MATERIALIZED (
    SELECT c.cell, c.subtree_end, c.generation FROM _stored_cells(of_specimen) c, asked WHERE _default AND c.generation <= 3
),
clones AS MATERIALIZED (
    FROM forest f QUALIFY f.subtree_end > f.cell + 1
        OR count(*) FILTER (f.subtree_end > f.cell + 1) OVER (PARTITION BY f.generation) <= 1
),
usual AS (
    SELECT coalesce(min(g.generation), 0) AS generation
    FROM (SELECT k.generation FROM clones k GROUP BY ALL HAVING count(*) >= 4) g
),
tops AS MATERIALIZED (
    SELECT top.cell, top.subtree_end, top.fault
    FROM (SELECT unnest(chosen) AS _one) wanted, _cell(of_specimen, wanted._one) top
    UNION ALL
    SELECT f.cell, f.subtree_end, NULL FROM forest f JOIN usual u ON u.generation = f.generation
    WHERE u.generation = 0 OR f.cell IN (SELECT k.cell FROM clones k)
)
SELECT clone.cell, max(clone.founder) AS founder, NULL::VARCHAR AS fault
FROM (SELECT unnest(range(tops.cell, tops.subtree_end))::INTEGER AS cell, tops.cell AS founder FROM tops) clone
GROUP BY clone.cell
UNION ALL
SELECT NULL, NULL, tops.fault FROM tops WHERE tops.fault IS NOT NULL;
