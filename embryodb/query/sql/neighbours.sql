-- The cells that touch a cell at a time, with the `area` of each contact. `source` is `measured` where there are masks
-- of cells. Otherwise contacts are `estimated` from the nuclei, and those with a `probability` above a half are given.
-- For a pool, `probability` is the share of its members that show the contact, of those that have both cells then.
-- A reference keeps that share for up to 16 members in some frames, and the nearest in which both cells live is given.
CREATE OR REPLACE TEMP MACRO neighbours(specimen, cell, time) AS TABLE
WITH top AS MATERIALIZED (FROM _cell(specimen, cell)), at_frame AS MATERIALIZED (FROM _frame(specimen, time)),
named AS MATERIALIZED (FROM _cells(specimen)), tracked AS (FROM _nuclei(specimen)),
alive AS MATERIALIZED (
    SELECT n.*, c.name, c.parent, c.subtree_end, c.first_frame, c.last_frame
    FROM tracked n JOIN at_frame m ON m.frame = n.frame JOIN named c ON c.cell = n.cell
), faults AS (
    SELECT coalesce(t.fault, m.fault, CASE
        WHEN t.cell NOT IN (SELECT a.cell FROM alive a) THEN concat('That cell has no nucleus at ', round(m.time, 2), ' min.')
        WHEN (SELECT count(a.x) FROM alive a) = 0 THEN 'That specimen has no positions.' END) AS fault
    FROM top t, at_frame m
), members AS MATERIALIZED (
    FROM _members() m SEMI JOIN alive a ON a.specimen = m.target
), clocks AS (
    -- Each member's own time, by the two knots of its warp around the canonical time.
    SELECT w.specimen, w.time + (m.time - w.target_time) * (lead(w.time) OVER knots - w.time)
        / (lead(w.target_time) OVER knots - w.target_time) AS own_time
    FROM _stored_time_warps() w JOIN members k ON k.specimen = w.specimen AND k.target = w.target, at_frame m
    WINDOW knots AS (PARTITION BY w.specimen ORDER BY w.time)
    QUALIFY m.time BETWEEN w.target_time AND lead(w.target_time) OVER knots
), shots AS MATERIALIZED (
    SELECT f.specimen, k.target, arg_min(f.frame, coalesce(abs(f.time - c.own_time), 0)) AS frame
    FROM _stored_frames() f JOIN members k ON k.specimen = f.specimen LEFT JOIN clocks c ON c.specimen = f.specimen
    GROUP BY ALL HAVING count(c.own_time) > 0 OR count(*) = 1
), identities AS (
    -- A member's cell that has divided early stands for its mother.
    SELECT m.specimen, m.cell, a.cell AS label
    FROM _stored_matches() m JOIN shots s ON s.specimen = m.specimen AND s.target = m.target AND m.rank = 1
    JOIN alive a ON m.target_cell >= a.cell AND m.target_cell < a.subtree_end
), pooled AS MATERIALIZED (
    SELECT n.specimen AS embryo, n.frame, n.cell AS id, c.parent, [n.x, n.y, n.z]::DOUBLE[3] AS p, i.label
    FROM _stored_cells() c JOIN (FROM _stored_nuclei() n SEMI JOIN shots s ON s.specimen = n.specimen AND s.frame = n.frame) n
        ON c.specimen = n.specimen AND c.cell = n.cell
    LEFT JOIN identities i ON i.specimen = n.specimen AND i.cell = n.cell
), seen AS MATERIALIZED (SELECT count(*) > 0 AS in_members FROM pooled k JOIN top t ON t.cell = k.label),
embryos AS MATERIALIZED (
    SELECT e.*, coalesce(e.label = t.cell, false) AS asked FROM (
        FROM pooled WHERE (FROM seen) UNION ALL
        SELECT a.specimen, a.frame, a.cell, a.parent, [a.x, a.y, a.z]::DOUBLE[3], a.cell FROM alive a
        WHERE NOT (FROM seen) AND a.x IS NOT NULL
    ) e, top t
), measured AS MATERIALIZED (
    FROM _stored_contacts() c SEMI JOIN embryos e ON e.embryo = c.specimen AND e.frame = c.frame
), unmeasured AS (FROM embryos e ANTI JOIN measured c ON c.specimen = e.embryo),
touching AS (
    SELECT c.specimen AS embryo, unnest([c.cell_a, c.cell_b]) AS id, unnest([c.cell_b, c.cell_a]) AS other, c.area,
        1.0::DOUBLE AS probability, true AS measured FROM measured c
    UNION ALL
    SELECT v.embryo, v.id, v.other, v.area, v.probability, false FROM _voronoi_faces('unmeasured') v WHERE v.probability > 0.5
), shown AS (
    SELECT t.embryo, b.label, sum(t.area) AS area, max(t.probability) AS probability, bool_and(t.measured) AS measured
    FROM touching t JOIN embryos a ON a.embryo = t.embryo AND a.id = t.id AND a.asked
    JOIN embryos b ON b.embryo = t.embryo AND b.id = t.other AND NOT b.asked GROUP BY ALL
), able AS (
    SELECT e.label, count(DISTINCT e.embryo) AS embryos
    FROM embryos e SEMI JOIN embryos a ON a.embryo = e.embryo AND a.asked GROUP BY ALL
), kept AS MATERIALIZED (FROM _stored_reference_contacts(specimen)),
sampled AS MATERIALIZED (
    SELECT a.specimen, a.cell, a.name, arg_min(f.frame, (abs(f.frame - a.frame), f.frame)) AS frame
    FROM (SELECT DISTINCT k.frame FROM kept k) f
    JOIN (FROM named c SEMI JOIN top t ON t.cell = c.cell) own ON f.frame BETWEEN own.first_frame AND own.last_frame
    JOIN alive a ON f.frame BETWEEN a.first_frame AND a.last_frame GROUP BY ALL
)
FROM (
    SELECT a.specimen, a.cell, a.name, avg(s.area) AS area,
        CASE WHEN (FROM seen) THEN count(*) / n.embryos ELSE max(s.probability) END AS probability,
        CASE WHEN bool_and(s.measured) THEN 'measured' ELSE 'estimated' END AS source, n.embryos AS n_embryos
    FROM shown s JOIN alive a ON a.cell = s.label JOIN able n ON n.label = s.label ANTI JOIN sampled k ON k.cell = s.label
    GROUP BY a.specimen, a.cell, a.name, n.embryos
    UNION ALL
    SELECT s.specimen, s.cell, s.name, k.area, k.probability, if(k.measured, 'measured', 'estimated'), k.n_embryos
    FROM top t CROSS JOIN sampled s
    JOIN kept k ON k.frame = s.frame AND k.cell_a = least(t.cell, s.cell) AND k.cell_b = greatest(t.cell, s.cell)
    UNION ALL BY NAME FROM _refuse('faults')
) found ORDER BY found.probability DESC, found.cell OFFSET 0;
