SELECT n.nspname::text, c.relname::text, array_agg(g.tgname::text), bool_and(g.tgenabled = 'A')
FROM pg_trigger g JOIN pg_proc f ON f.oid = g.tgfoid JOIN pg_class c ON c.oid = g.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE f.pronamespace = 'reshard'::regnamespace
GROUP BY 1, 2
