-- Each guard, with the digest that is its argument, or nothing if it is not enabled as it must be.
SELECT n.nspname::text, c.relname::text, g.tgname::text,
       CASE WHEN g.tgenabled = 'A' THEN encode(btrim(g.tgargs, '\x00'::bytea), 'escape') ELSE '' END
FROM pg_trigger g JOIN pg_proc f ON f.oid = g.tgfoid JOIN pg_class c ON c.oid = g.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE f.pronamespace = 'reshard'::regnamespace
