-- Why a specimen cannot be used, or NULL.
CREATE OR REPLACE TEMP MACRO _specimen_fault(of_specimen) AS
CASE WHEN getvariable('_files_specimens')[md5(of_specimen)] IS NULL THEN
    concat('The atlas has no specimen ''', of_specimen, '''. The table specimens lists them.')
END;
