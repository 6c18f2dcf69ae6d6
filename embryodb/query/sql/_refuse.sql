-- No rows, or an error if the CTE of this name has a `fault`. A macro ends with
--     FROM (... UNION ALL BY NAME FROM _refuse('name')) OFFSET 0
-- Elsewhere the optimiser drops an error beside an empty table, or under a caller's filter.
CREATE OR REPLACE TEMP MACRO _refuse(faults_name) AS TABLE
SELECT NULL::VARCHAR AS specimen FROM query_table(faults_name) faults WHERE error(faults.fault);
