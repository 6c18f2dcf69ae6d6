-- Over the states of one gene: a message if all are unknown, which no answer may pass off as "not expressed".
CREATE OR REPLACE TEMP MACRO _dispute_fault(span) AS CASE WHEN bool_and(_disputed(span)) THEN
    concat('It is unknown where gene ''', any_value(span.gene), ''' is on in ''', any_value(span.specimen),
        ''': its replicates have no consensus. See the table replicate_agreement, and add or remove a replicate.')
END;
