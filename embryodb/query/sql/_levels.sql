-- A gene's level in each nucleus, interpolated between its cell's knots.
CREATE OR REPLACE TEMP MACRO _levels(of_specimen := NULL, of_gene := NULL) AS TABLE
WITH knots AS (FROM _stored_expression_knots(of_specimen, of_gene)),
placed AS (FROM _stored_nuclei(of_specimen)),
pieces AS (
    SELECT k.*, coalesce(lead(k.frame) OVER life, k.frame + 1) AS next_frame,
        coalesce(lead(k.level) OVER life - k.level, 0) AS level_step,
        coalesce(lead(k.se) OVER life - k.se, 0) AS se_step,
        coalesce(lead(k.spread) OVER life - k.spread, 0) AS spread_step
    FROM knots k WINDOW life AS (PARTITION BY k.specimen, k.gene, k.cell ORDER BY k.frame)
), along AS (
    SELECT p.*, n.nucleus, n.frame AS at_frame, n.time, (n.frame - p.frame) / (p.next_frame - p.frame) AS part
    FROM pieces p JOIN placed n
        ON n.specimen = p.specimen AND n.cell = p.cell AND n.frame >= p.frame AND n.frame < p.next_frame
)
SELECT a.specimen, a.nucleus, a.cell, a.at_frame AS frame, a.time, a.gene, a.level + a.part * a.level_step AS level,
    sqrt((a.se + a.part * a.se_step) ** 2 + (a.spread + a.part * a.spread_step) ** 2) AS sd,
    a.se + a.part * a.se_step AS se, a.spread + a.part * a.spread_step AS spread, a.n_embryos
FROM along a;
