-- Population variance in total, within lineages and between them, from a CTE with one row a lineage:
-- `n` cells, their `mean` (a list, one entry a dimension) and their `variance`, summed over dimensions.
CREATE OR REPLACE TEMP MACRO _variance_split(lineages_name) AS TABLE
WITH means AS (
    SELECT l.n, unnest(l.mean) AS mean, generate_subscripts(l.mean, 1) AS axis FROM query_table(lineages_name) l
), offsets AS (
    SELECT n, mean - sum(n * mean) OVER along / sum(n) OVER along AS distance
    FROM means WINDOW along AS (PARTITION BY axis)
), sums AS (
    SELECT coalesce(sum(l.n), 0)::BIGINT AS n_cells, count(*) AS n_lineages,
        weighted_avg(l.variance, l.n) AS within,
        (SELECT sum(n * distance * distance) FROM offsets) / sum(l.n) AS "between"
    FROM query_table(lineages_name) l
)
SELECT *, within + "between" AS total, "between" / nullif(within + "between", 0) AS between_share FROM sums;
