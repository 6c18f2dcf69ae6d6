-- What was measured of a gene in each nucleus: the raw `value`, its `background`, and the `score`, which is the
-- probability that it is on, from even odds. They rest on the one specimen, and are filled on import.
CREATE OR REPLACE TEMP VIEW expression_scores AS
SELECT v.specimen, v.nucleus, v.gene, v.value, v.score,
    CASE WHEN v.ubiquity > 0.5 THEN 0 ELSE v.background END AS background
FROM _stored_expression_values() v;
