-- Every user relation, and whether it is a table, in bytewise order.
SELECT coalesce(json_agg(json_build_array(json_build_object('schema', n.nspname, 'name', c.relname), c.relkind IN ('r', 'p'))
                         ORDER BY convert_to(n.nspname, 'UTF8'), convert_to(c.relname, 'UTF8')), '[]')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm', 'S') AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'reshard')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
