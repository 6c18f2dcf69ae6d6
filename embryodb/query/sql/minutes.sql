-- A time in minutes, from a number of minutes or a text such as '16h', '90 min' or '1h30m'. NULL for other text.
CREATE OR REPLACE TEMP MACRO minutes(time) AS
coalesce(
    try_cast(time AS DOUBLE),
    epoch(try_cast(regexp_replace(lower(time::VARCHAR), '([hd])pf\s*$', '\1') AS INTERVAL)) / 60);
