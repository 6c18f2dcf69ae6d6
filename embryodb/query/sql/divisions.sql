-- Each division into two: the mother's `cell` and `name`, its `time`, and its daughters `first` and `second`, in the
-- order of their names. `dx`, `dy`, `dz` is the unit vector from the first to the second as they appear, in anatomical
-- axes where there are any. `volume_ratio` is the first's median volume over the second's.
CREATE OR REPLACE TEMP VIEW divisions AS
WITH named AS MATERIALIZED (FROM _cells()),
lives AS MATERIALIZED (
    SELECT specimen, cell, min(time) AS first_time, max(time) AS last_time, median(volume) AS volume,
        [arg_min(x, frame), arg_min(y, frame), arg_min(z, frame)] AS place
    FROM _anatomical() GROUP BY ALL
), pairs AS (
    SELECT specimen, c.parent AS cell, min(l.first_time) AS first_time,
        list({cell: cell, volume: l.volume, place: l.place} ORDER BY _name_order(c.name), cell) AS d
    FROM named c JOIN lives l USING (specimen, cell) WHERE c.parent IS NOT NULL GROUP BY ALL HAVING count(*) = 2
)
SELECT specimen, cell, c.name, (l.last_time + p.first_time) / 2 AS time, d[1].cell AS first, d[2].cell AS second,
    (d[2].place[1] - d[1].place[1]) / apart AS dx, (d[2].place[2] - d[1].place[2]) / apart AS dy,
    (d[2].place[3] - d[1].place[3]) / apart AS dz, d[1].volume / nullif(d[2].volume, 0) AS volume_ratio
FROM (
    SELECT *, nullif(sqrt(list_sum([(d[2].place[i] - d[1].place[i]) ^ 2 FOR i IN [1, 2, 3]])), 0) AS apart FROM pairs
) p JOIN named c USING (specimen, cell) JOIN lives l USING (specimen, cell);
