-- Each table that holds rows itself, with the table that a plan names for it.
SELECT coalesce(json_agg(json_build_object(
    'name', json_build_object('schema', n.nspname, 'name', c.relname),
    'root', json_build_object('schema', rn.nspname, 'name', r.relname),
    'pages', coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int,
    'disk_bytes', coalesce(pg_total_relation_size(c.oid), 0),
    'rewrites', pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid),
    'readable', coalesce(has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
                         AND NOT row_security_active(c.oid), false),
    'defaults', (SELECT coalesce(json_object_agg(a.attname, coalesce(pg_get_expr(d.adbin, d.adrelid), 'nextval(')), '{}')
                 FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
                 WHERE a.attrelid = c.oid AND (a.atthasdef OR a.attidentity <> '')),
    'indexed', ARRAY(SELECT a.attname FROM pg_index i JOIN pg_attribute a ON (a.attrelid, a.attnum) = (c.oid, i.indkey[0])
                     WHERE i.indrelid = c.oid)) ORDER BY n.nspname, c.relname), '[]')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class r ON r.oid = coalesce(pg_partition_root(c.oid), c.oid) JOIN pg_namespace rn ON rn.oid = r.relnamespace
WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'reshard')
