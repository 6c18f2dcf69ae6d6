-- One row: the frame nearest to a time, or else a fault. The movie reaches half a frame past each end.
CREATE OR REPLACE TEMP MACRO _frame(of_specimen, at_time) AS TABLE
WITH asked AS (
    SELECT of_specimen::VARCHAR AS _specimen, at_time::VARCHAR AS _text, minutes(at_time) AS _minutes,
        _specimen_fault(of_specimen) AS _fault
), clock AS (
    SELECT bool_and(s.time_calibrated) AS calibrated FROM _stored_specimens(of_specimen) s
), movie AS (
    SELECT arg_min(f.frame, (abs(f.time - _minutes), f.frame)) AS frame,
        arg_min(f.time, (abs(f.time - _minutes), f.frame)) AS nearest,
        min(f.time, 2) AS early, max(f.time, 2) AS late
    FROM _stored_frames(of_specimen) f, asked
)
SELECT movie.frame, movie.nearest AS time, coalesce(_fault, CASE
    WHEN isfinite(_minutes) IS NOT true THEN
        concat('''', _text, ''' is not a time. Give minutes, or a text such as ''16h''.')
    WHEN try_cast(_text AS DOUBLE) IS NULL AND len(early) > 1 AND NOT clock.calibrated THEN
        concat('The times of ''', _specimen, ''' count frames, so ''', _text,
            ''' cannot be found. Give a number, or run embryodb annotate with --frame-minutes.')
    WHEN (_minutes BETWEEN early[1] - coalesce((early[2] - early[1]) / 2, 0.5)
        AND late[1] + coalesce((late[1] - late[2]) / 2, 0.5)) IS NOT true THEN
        concat('Time ', round(_minutes, 2), ' min is outside the movie of ''', _specimen, ''', which runs from ',
            round(early[1], 2), ' to ', round(late[1], 2), ' min.')
END) AS fault
FROM movie, asked, clock;
