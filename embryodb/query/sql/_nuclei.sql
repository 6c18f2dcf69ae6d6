CREATE OR REPLACE TEMP MACRO _nuclei(of_specimen := NULL) AS TABLE
SELECT n.* EXCLUDE (link_probability) REPLACE (coalesce(n.source_id, n.nucleus::VARCHAR) AS source_id)
FROM _stored_nuclei(of_specimen) n;
