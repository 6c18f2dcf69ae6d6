-- How much evidence each gene has at each stage. Live reporters share a row, with no stage.
-- Columns: gene, target, stage, first_time, last_time, n_stains, n_reporters, n_used, n_outliers, and status
-- (confirmed, unconfirmed or no consensus).
CREATE OR REPLACE TEMP VIEW gene_coverage AS
SELECT e.gene, e.specimen AS target, e.stage, min(e.first_time) AS first_time, max(e.last_time) AS last_time,
    count(*) FILTER (e.kind = 'stain') AS n_stains, count(*) FILTER (e.kind = 'reporter') AS n_reporters,
    count(*) FILTER (e.status IN ('confirmed', 'unconfirmed')) AS n_used,
    count(*) FILTER (e.status = 'outlier') AS n_outliers,
    CASE WHEN bool_or(e.status = 'confirmed') THEN 'confirmed'
        WHEN bool_or(e.status = 'no consensus') THEN 'no consensus' ELSE 'unconfirmed' END AS status
FROM _stored_expression_sources() e GROUP BY e.gene, e.specimen, e.stage ORDER BY e.gene, e.specimen, e.stage;
