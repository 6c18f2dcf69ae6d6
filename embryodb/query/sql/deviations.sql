-- One pooled, compared or registered embryo's cells, the most unusual first: their `status` (present, missing or extra), `distance` from
-- the canonical path, `division_delay` and `cycle_change`. Each is measured against the spread of the other members, which
-- is drawn towards that of all cells, as few embryos give a poor estimate. `deviation` is in standard deviations:
-- the larger of `position_z` and `timing_z`. An extra cell, or a missing one that all others have, counts as 5.
CREATE OR REPLACE TEMP MACRO deviations(specimen, canonical := 'canonical') AS TABLE
WITH asked AS MATERIALIZED (SELECT specimen::VARCHAR AS _specimen, canonical::VARCHAR AS _target),
faults AS MATERIALIZED (
    SELECT coalesce(
        _specimen_fault(_specimen), _specimen_fault(_target),
        CASE WHEN NOT EXISTS (FROM _stored_members() m WHERE (m.specimen, m.target) = (_specimen, _target)) THEN
            concat('''', _specimen, ''' is not matched to ''', _target, '''. Run pool with it, or register it.')
        END
    ) AS fault FROM asked
),
canonical_names AS MATERIALIZED (FROM _cells(canonical)),
own_cells AS MATERIALIZED (FROM _cells(specimen)),
own_frames AS MATERIALIZED (FROM _stored_frames(specimen)),
own_matches AS MATERIALIZED (SELECT m.* FROM _stored_matches(specimen) m JOIN asked ON m.target = _target),
everyone AS MATERIALIZED (
    SELECT c.*, m.averaged, c.specimen = _specimen AS mine, c.division_time - c.birth_time AS cycle
    FROM _stored_member_cells() c JOIN asked ON c.target = _target
    JOIN _stored_members() m ON (m.specimen, m.target) = (c.specimen, c.target)
),
card AS MATERIALIZED (FROM _stored_reference_cards(canonical)),
means AS (FROM _stored_canonical_cells(canonical)),
spreads AS (SELECT p.cell, avg(p.cov_xx + p.cov_yy + p.cov_zz) AS variance FROM _stored_canonical_positions(canonical) p GROUP BY ALL),
spans AS MATERIALIZED (
    SELECT m.first_time, m.last_time FROM _stored_members() m JOIN asked ON m.target = _target WHERE m.averaged
    UNION ALL SELECT min(f.time), max(f.time) FROM _stored_frames() f SEMI JOIN card USING (specimen)
),
others AS MATERIALIZED (
    SELECT e.target_cell, avg(e.present::INTEGER) AS presence,
        count(e.distance) AS n, coalesce(sum(e.distance ** 2), 0) AS scatter,
        avg(e.division_time) AS division, count(e.division_time) AS n_division, var_samp(e.division_time) AS of_division,
        avg(e.cycle) AS cycle, count(e.cycle) AS n_cycle, var_samp(e.cycle) AS of_cycle
    FROM everyone e WHERE e.averaged AND NOT e.mine GROUP BY ALL
    UNION ALL -- a reference has these figures, and no members
    SELECT k.cell, k.presence, k.n_embryos, (k.n_embryos - 1) * coalesce(p.variance, 0),
        k.division_time_mean, k.n_embryos, k.division_time_sd ** 2, k.cycle_length_mean, k.n_embryos, k.cycle_length_sd ** 2
    FROM (FROM means SEMI JOIN card USING (specimen)) k JOIN spreads p ON p.cell = k.cell
),
usual AS (
    SELECT
        coalesce(nullif(median(o.scatter / nullif(o.n, 0)) FILTER (o.n > 1), 0),
            (SELECT median(e.distance ** 2) FROM everyone e WHERE e.mine)) + 1e-12 AS of_place,
        -- A time is known to a frame at best.
        greatest(median(o.of_division), (
            SELECT (max(f.time) - min(f.time)) / count(*) FROM _stored_frames() f JOIN asked ON f.specimen = _target
        ) ** 2 / 6) + 1e-12 AS of_time
    FROM others o
),
measured AS (
    SELECT e.target_cell, CASE WHEN e.present THEN 'present' ELSE 'missing' END AS status, o.presence, e.distance,
        e.distance * sqrt(3 * (coalesce(o.n, 0) + 4) / (coalesce(o.scatter, 0) + 4 * of_place)) AS position_z,
        e.division_time - o.division AS division_delay, e.cycle - o.cycle AS cycle_change,
        -- The cycle length, where there is one, so that a late mother does not make all her clone look late.
        coalesce(
            cycle_change / sqrt((o.n_cycle * coalesce(o.of_cycle, 0) + 4 * of_time) / (o.n_cycle + 3)),
            division_delay / sqrt((o.n_division * coalesce(o.of_division, 0) + 4 * of_time) / (o.n_division + 3))
        ) AS timing_z,
        CASE WHEN e.present THEN greatest(position_z, abs(timing_z)) ELSE 5 * o.presence END AS deviation
    FROM usual, everyone e LEFT JOIN others o USING (target_cell) WHERE e.mine
),
warp AS (
    SELECT w.time, w.target_time, lead(w.time) OVER later AS next_time, lead(w.target_time) OVER later AS next_target
    FROM _stored_time_warps(specimen) w JOIN asked ON w.target = _target WINDOW later AS (ORDER BY w.time)
),
extra AS (
    SELECT c.cell, c.name, 'extra' AS status, 5 * least(1, (c.last_frame - c.first_frame + 1) / 5) AS deviation
    FROM own_cells c ANTI JOIN own_matches USING (cell) JOIN own_frames f ON f.frame = c.first_frame
    LEFT JOIN warp w ON f.time >= w.time AND f.time < w.next_time
    WHERE NOT EXISTS (FROM warp) OR EXISTS (
        FROM spans m
        WHERE w.target_time + (f.time - w.time) * (w.next_target - w.target_time) / (w.next_time - w.time)
            BETWEEN m.first_time - 1e-6 AND m.last_time
    )
),
listed AS (
    SELECT best.cell, named.name, measured.* FROM measured
    JOIN canonical_names named ON named.cell = measured.target_cell
    LEFT JOIN (
        SELECT m.target_cell, arg_max(m.cell, m.probability) AS cell FROM own_matches m GROUP BY ALL
    ) best ON best.target_cell = measured.target_cell AND measured.status = 'present'
    UNION ALL BY NAME FROM extra
)
FROM (
    SELECT _specimen AS specimen,
        row_number() OVER (ORDER BY listed.deviation DESC NULLS LAST, listed.target_cell, listed.cell) AS rank,
        listed.* EXCLUDE (presence)
    FROM asked, listed
    UNION ALL BY NAME FROM _refuse('faults')
) ORDER BY rank OFFSET 0;
