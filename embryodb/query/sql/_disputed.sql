-- Whether a row of expression_spans is unknown, as the gene's replicates have no consensus.
CREATE OR REPLACE TEMP MACRO _disputed(span) AS (span.evidence = 'prior' AND span.probability = 0.5);
