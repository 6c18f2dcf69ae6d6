-- Why a gene has no states in a specimen, or NULL.
CREATE OR REPLACE TEMP MACRO _gene_fault(of_specimen, of_gene) AS coalesce(_specimen_fault(of_specimen),
CASE WHEN getvariable('_files_expression_spans')[md5(of_specimen) || md5(_spelling(of_gene))] IS NULL THEN
    concat('Specimen ''', of_specimen, ''' has no states for gene ''', of_gene,
        '''. If the table gene_coverage does not list it under another spelling, run embryodb express with --on ''',
        of_specimen, '''.')
END);
