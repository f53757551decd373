-- Every user sequence, with the tables that draw from it and the furthest value that all can hold.
WITH fed(sequence, tbl, attnum) AS MATERIALIZED (
    SELECT objid, refobjid, refobjsubid FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i') AND refobjsubid > 0
    UNION
    SELECT d.refobjid, a.adrelid, a.adnum FROM pg_depend d JOIN pg_attrdef a ON a.oid = d.objid
    WHERE d.classid = 'pg_attrdef'::regclass AND d.refclassid = 'pg_class'::regclass
), feeds AS (
    SELECT fed.sequence, jsonb_agg(DISTINCT jsonb_build_object('schema', n.nspname, 'name', c.relname)) AS tables,
           min(CASE a.atttypid WHEN 'int2'::regtype THEN 32767 WHEN 'int4'::regtype THEN 2147483647 END) AS largest
    FROM fed JOIN pg_class c ON c.oid = fed.tbl AND c.relkind = 'r' JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = fed.tbl AND a.attnum = fed.attnum
    GROUP BY 1
)
SELECT coalesce(json_agg(r), '[]') FROM (
    SELECT json_build_object('schema', n.nspname, 'name', c.relname) AS name,
           s.seqincrement AS increment, s.seqstart AS start, s.seqcycle AS cycles, s.seqcache > 1 AS cached,
           pg_has_role(c.relowner, 'USAGE') AS owned,
           CASE WHEN s.seqincrement > 0 THEN least(s.seqmax, feeds.largest) ELSE greatest(s.seqmin, -feeds.largest) END AS last,
           coalesce(feeds.tables, '[]') AS tables
    FROM pg_sequence s JOIN pg_class c ON c.oid = s.seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN feeds ON feeds.sequence = c.oid
    WHERE n.nspname !~ '^pg_' AND n.nspname <> 'reshard'
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
) r
