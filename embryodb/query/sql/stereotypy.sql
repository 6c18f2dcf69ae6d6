-- Variance between the embryos of a canonical specimen: `position_variance` (µm², summed over the axes),
-- `division_time_variance` (min²), and `cell_count_mean` and `cell_count_variance`. A row of `level` 'cell' covers the cell's
-- life, in which an embryo counts 1 if it has the cell. A row of level 'lineage' covers a founder's clone in one frame.
-- `founders` is as in `lineage_variance`.
CREATE OR REPLACE TEMP MACRO stereotypy(canonical, founders := NULL) AS TABLE
WITH asked AS MATERIALIZED (
    SELECT canonical::VARCHAR AS _specimen, coalesce(
        _specimen_fault(canonical),
        CASE WHEN NOT EXISTS (FROM _stored_canonical_cells(canonical)) THEN
            concat('''', canonical, ''' is no canonical specimen. Name one that pool made.')
        END
    ) AS fault
),
named AS MATERIALIZED (FROM _cells(canonical)),
founded AS MATERIALIZED (FROM _founders(canonical, founders, 'named')),
timed AS MATERIALIZED (FROM _stored_canonical_cells(canonical)),
frame_times AS MATERIALIZED (FROM _stored_frames(canonical)),
spread AS MATERIALIZED (
    SELECT p.cell, p.frame, p.cov_xx + p.cov_yy + p.cov_zz AS variance FROM _stored_canonical_positions(canonical) p
),
embryos AS MATERIALIZED (
    SELECT m.* FROM _stored_members() m JOIN asked ON m.target = asked._specimen WHERE m.averaged
),
own AS MATERIALIZED (SELECT c.* FROM _stored_member_cells() c JOIN embryos USING (specimen, target)),
alive AS (
    SELECT own.specimen, founded.founder, frame_times.frame, count(*) AS cells
    FROM own JOIN founded ON founded.cell = own.target_cell
    JOIN frame_times ON frame_times.time BETWEEN own.first_time - 1e-6 AND own.last_time + 1e-6
    WHERE (frame_times.time >= own.division_time - 1e-6) IS NOT true
    GROUP BY ALL
),
clones AS MATERIALIZED (
    SELECT founded.founder, spread.frame, avg(spread.variance) AS position_variance,
        avg(timed.division_time_sd ** 2) AS division_time_variance
    FROM spread JOIN founded USING (cell) JOIN timed USING (cell) GROUP BY ALL
),
counts AS (
    SELECT clones.founder, clones.frame, count(*) AS n_embryos,
        avg(coalesce(alive.cells, 0)) AS cell_count_mean, var_samp(coalesce(alive.cells, 0)) AS cell_count_variance
    FROM clones JOIN frame_times USING (frame)
    JOIN embryos ON frame_times.time BETWEEN embryos.first_time - 1e-6 AND embryos.last_time + 1e-6
    LEFT JOIN alive ON (alive.specimen, alive.founder, alive.frame) = (embryos.specimen, clones.founder, clones.frame)
    GROUP BY ALL
),
levels AS (
    SELECT 'cell' AS level, timed.cell, founded.founder, named.first_frame AS frame, timed.n_embryos,
        paths.position_variance, timed.division_time_sd ** 2 AS division_time_variance,
        had.cell_count_mean, had.cell_count_variance
    FROM timed JOIN named USING (cell) LEFT JOIN founded USING (cell)
    JOIN (SELECT spread.cell, avg(spread.variance) AS position_variance FROM spread GROUP BY ALL) paths USING (cell)
    LEFT JOIN (
        SELECT own.target_cell AS cell, avg(own.present::INTEGER) AS cell_count_mean,
            var_samp(own.present::INTEGER) AS cell_count_variance
        FROM own GROUP BY ALL
    ) had USING (cell)
    UNION ALL BY NAME
    SELECT 'lineage' AS level, clones.founder AS cell, * FROM clones LEFT JOIN counts USING (founder, frame)
)
FROM (
    (
        SELECT asked._specimen AS specimen, levels.level, levels.cell, named.name, top.name AS founder,
            levels.frame, frame_times.time, levels.* EXCLUDE (level, cell, founder, frame)
        FROM asked, levels JOIN named ON named.cell = levels.cell JOIN frame_times ON frame_times.frame = levels.frame
        LEFT JOIN named top ON top.cell = levels.founder
    )
    UNION ALL BY NAME FROM _refuse('asked')
    UNION ALL BY NAME FROM _refuse('founded')
) ORDER BY level, cell, frame OFFSET 0;
