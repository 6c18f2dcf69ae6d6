-- One specimen's `features`, in its own columns and types, which the view has to reconcile across specimens.
CREATE OR REPLACE TEMP MACRO nucleus_features(specimen) AS TABLE
-- A specimen that has none borrows the columns of a table that is always there, and gives no rows.
WITH asked AS (SELECT specimen::VARCHAR AS _specimen, _specimen_fault(specimen) AS fault,
    getvariable('_files_features')[md5(specimen)] IS NOT NULL AS _has)
FROM (
    SELECT own.* FROM read_parquet(getvariable('_root') || '/' || coalesce(
        getvariable('_files_features')[md5(specimen)][1], getvariable('_files_nuclei')['all'][1]
    ), hive_partitioning = false) own, asked WHERE own.specimen = _specimen AND _has
    UNION ALL BY NAME FROM _refuse('asked')
) OFFSET 0;
