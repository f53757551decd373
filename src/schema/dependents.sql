-- The user's objects that would keep the functions and views of schema reshard from being dropped.
SELECT DISTINCT regexp_replace(pg_describe_object(d.classid, d.objid, 0), '^rule _RETURN on ', '')
FROM pg_depend d LEFT JOIN pg_trigger g ON d.classid = 'pg_trigger'::regclass AND g.oid = d.objid
     LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid
WHERE d.deptype = 'n' AND d.refclassid IN ('pg_proc'::regclass, 'pg_class'::regclass) AND d.refobjid >= 16384
  AND (pg_identify_object(d.refclassid, d.refobjid, 0)).schema = 'reshard'
  AND coalesce(g.tgname NOT LIKE 'reshard\_guard\_%', true)
  AND coalesce((pg_identify_object('pg_class'::regclass, r.ev_class, 0)).schema, (pg_identify_object(d.classid, d.objid, 0)).schema, '') <> 'reshard'
ORDER BY 1
