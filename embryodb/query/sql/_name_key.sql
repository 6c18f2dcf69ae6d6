-- What all spellings of one cell's name share: Conklin's A7.4 and A7.4* are ASTEC's a7.0004_ and a7.0004*.
CREATE OR REPLACE TEMP MACRO _name_key(of_name) AS
CASE WHEN contains(of_name, '.') AND regexp_full_match(of_name, '[abAB]\d{1,2}\.0*[1-9]\d{0,8}[_*]?')
    THEN regexp_replace(rtrim(lower(of_name), '_'), '\.0+', '.') ELSE of_name END;
