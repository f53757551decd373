SELECT coalesce(json_agg(json_build_object(
    'name', k.conname,
    'cascades', k.confdeltype NOT IN ('a', 'r') OR k.confupdtype NOT IN ('a', 'r'),
    'child', (SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = conrelid),
    'parent', (SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = confrelid),
    'columns', ARRAY(
        SELECT json_build_array(c.attname, p.attname, format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname))
        FROM unnest(k.conkey, k.confkey, k.conpfeqop) pair(child, parent, equals)
        JOIN pg_attribute c ON (c.attrelid, c.attnum) = (conrelid, pair.child)
        JOIN pg_attribute p ON (p.attrelid, p.attnum) = (confrelid, pair.parent)
        JOIN pg_operator o ON o.oid = pair.equals)) ORDER BY k.conname), '[]')
FROM pg_constraint k WHERE contype = 'f' AND conparentid = 0 AND connamespace <> coalesce(to_regnamespace('reshard'), 0)
