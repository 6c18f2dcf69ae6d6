-- Where a pooled embryo's tree departs from the canonical one, earliest first. Most are tracking errors.
-- One row for each such `cell`: its `problem` (starts without a mother, lost, other mother, extra division, missed division or
-- unmatched), its `canonical_name` in `target`, and the `frame`, `time`, `source_id` and position of the nucleus to look at.
CREATE OR REPLACE TEMP VIEW likely_errors AS
WITH best AS MATERIALIZED (
    SELECT c.*, e.target, m.target_cell, k.parent AS target_parent, k.fate AS target_fate, k.name AS canonical_name,
        w.division_time_mean AS due, w.division_time_sd AS spread, w.cycle_length_mean AS cycle, e.last_time,
        count(m.target_cell) OVER (PARTITION BY c.specimen, e.target, m.target_cell) AS pieces
    FROM _stored_members() e
    JOIN _stored_specimens() s ON s.specimen = e.specimen AND s.kind = 'live'
    JOIN _stored_cells() c ON c.specimen = e.specimen
    LEFT JOIN (FROM _stored_matches() m WHERE m.rank = 1 AND m.probability >= 0.5) m
        ON m.specimen = c.specimen AND m.target = e.target AND m.cell = c.cell
    LEFT JOIN _stored_cells() k ON k.specimen = e.target AND k.cell = m.target_cell
    LEFT JOIN _stored_canonical_cells() w ON w.specimen = e.target AND w.cell = m.target_cell
), judged AS MATERIALIZED (
    SELECT c.*, CASE
        WHEN c.target_cell IS NULL THEN CASE WHEN p.target_cell IS NOT NULL OR c.parent IS NULL THEN 'unmatched' END
        WHEN c.parent IS NULL AND c.first_frame > min(c.first_frame) OVER (PARTITION BY c.specimen)
            AND (c.target_parent IS NOT NULL OR c.pieces > 1) THEN 'starts without a mother'
        WHEN p.target_cell = c.target_cell THEN 'extra division'
        WHEN p.target_cell <> c.target_parent THEN 'other mother'
        WHEN c.fate = 'loss' AND c.target_fate IN ('division', 'end') THEN 'lost'
        WHEN c.fate = 'end' AND c.last_time > c.due + greatest(4 * c.spread, c.cycle / 2) THEN 'missed division'
        END AS problem
    FROM best c LEFT JOIN best p ON p.specimen = c.specimen AND p.target = c.target AND p.cell = c.parent
)
SELECT j.specimen, j.target, j.cell, j.problem, j.canonical_name, n.frame, n.time, n.source_id, n.x, n.y, n.z
FROM (
    SELECT j.*, CASE WHEN j.problem IN ('lost', 'missed division') THEN j.last_frame ELSE j.first_frame END AS frame
    FROM judged j WHERE j.problem IS NOT NULL
) j JOIN _nuclei() n ON n.specimen = j.specimen AND n.cell = j.cell AND n.frame = j.frame
ORDER BY j.specimen, j.target, n.frame, j.cell;
