-- For each cell at the `later` time, how it has moved from its `ancestor` (or itself) at the `earlier` one: `dx`, `dy`,
-- `dz` and `distance`, in anatomical axes where there are any. `depth` is its distance below the convex hull of the
-- nuclei, and `depth_change` is positive where it has moved inwards.
CREATE OR REPLACE TEMP MACRO migration(specimen, earlier, later) AS TABLE
WITH ends AS MATERIALIZED (
    SELECT 0 AS side, f.* FROM _frame(specimen, earlier) f UNION ALL SELECT 1, f.* FROM _frame(specimen, later) f
), faults AS (
    SELECT coalesce(min(e.fault), CASE WHEN arg_min(e.frame, e.side) > arg_max(e.frame, e.side)
        THEN 'Give the earlier time first.' END) AS fault FROM ends e
), named AS MATERIALIZED (FROM _cells(specimen)), placed AS (FROM _anatomical(specimen)),
points AS MATERIALIZED (
    SELECT e.side, n.specimen, n.cell, [n.x, n.y, n.z]::DOUBLE[3] AS p
    FROM placed n JOIN ends e ON e.frame = n.frame WHERE n.x IS NOT NULL
), hull AS (
    -- A flat embryo's hull is a polygon.
    SELECT d.side, d.u, max(array_dot_product(q.p, d.u)) AS reach
    FROM (
        SELECT f.side, CASE WHEN f.flat THEN [cos(d.direction), sin(d.direction), 0]::DOUBLE[3] ELSE d.u END AS u
        FROM _directions(256) d, (SELECT q.side, min(q.p[3]) = max(q.p[3]) AS flat FROM points q GROUP BY ALL) f
    ) d JOIN points q ON q.side = d.side GROUP BY ALL
), deep AS MATERIALIZED (
    SELECT q.side, q.specimen, q.cell, q.p, min(h.reach - array_dot_product(q.p, h.u)) AS depth
    FROM points q JOIN hull h ON h.side = q.side GROUP BY ALL
), sources AS (
    SELECT a.*, c.subtree_end, c.name FROM deep a JOIN named c ON c.cell = a.cell WHERE a.side = 0
)
FROM (
    SELECT b.specimen, b.cell, c.name, a.cell AS ancestor, a.name AS ancestor_name,
        b.p[1] - a.p[1] AS dx, b.p[2] - a.p[2] AS dy, b.p[3] - a.p[3] AS dz, array_distance(a.p, b.p) AS distance,
        b.depth, b.depth - a.depth AS depth_change
    FROM deep b JOIN sources a ON b.cell >= a.cell AND b.cell < a.subtree_end JOIN named c ON c.cell = b.cell
    WHERE b.side = 1
    UNION ALL BY NAME FROM _refuse('faults')
) found ORDER BY found.cell OFFSET 0;
