CREATE OR REPLACE TEMP VIEW expression_scores AS
SELECT v.specimen, v.nucleus, v.gene, v.value, v.score FROM _stored_expression_values() v;
