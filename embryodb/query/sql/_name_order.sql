-- Sorts names with their numbers by value, so that B8.9 comes before B8.10.
CREATE OR REPLACE TEMP MACRO _name_order(of_name) AS
(regexp_replace(lower(of_name), '\d+', '', 'g'), [try_cast(digits AS HUGEINT) FOR digits IN regexp_extract_all(of_name, '\d+')]);
