-- Deletes so many of each of the given rows, in one scan of a table that has no key.
WITH wanted AS MATERIALIZED (SELECT jsonb_object_agg({{wanted}}, {{count}}) AS counts FROM {{given}})
DELETE FROM ONLY {{table}} WHERE ctid = ANY (ARRAY(
    SELECT place FROM (
        SELECT place, digest, row_number() OVER (PARTITION BY digest) AS nth
        FROM (SELECT t.ctid AS place, {{found}} AS digest FROM ONLY {{table}} t WHERE {{narrow}} OFFSET 0) stored
        WHERE (SELECT counts FROM wanted) ? digest
    ) twin WHERE nth <= ((SELECT counts FROM wanted) ->> digest)::bigint))
