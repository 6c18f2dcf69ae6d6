-- Each cell's founder: its root, or the nearest cell at or above it in a list of names or numbers.
-- A name that means no one cell gives a row with a fault.
CREATE OR REPLACE TEMP MACRO _founders(of_specimen, chosen) AS TABLE
WITH asked AS (SELECT chosen IS NULL AS _roots),
tops AS MATERIALIZED (
    SELECT top.* FROM (SELECT unnest(chosen) AS _one) wanted, _cell(of_specimen, wanted._one) top
)
SELECT c.cell, c.root AS founder, NULL::VARCHAR AS fault FROM _stored_cells(of_specimen) c, asked WHERE _roots
UNION ALL
SELECT clone.cell, max(clone.founder), NULL
FROM (SELECT unnest(range(tops.cell, tops.subtree_end))::INTEGER AS cell, tops.cell AS founder FROM tops) clone
GROUP BY clone.cell
UNION ALL
SELECT NULL, NULL, tops.fault FROM tops WHERE tops.fault IS NOT NULL;
