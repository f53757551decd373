-- Notes the objects that this transaction has made.
INSERT INTO reshard.created (kind, identity)
SELECT o.type, o.identity
FROM (
    SELECT 'pg_namespace'::regclass::oid, oid FROM pg_namespace
    WHERE oid <> ALL (current_setting('reshard.schemas')::oid[]) AND xmin = pg_current_xact_id()::xid
    UNION
    SELECT classid, objid FROM pg_depend d
    WHERE refclassid = 'pg_namespace'::regclass AND deptype = 'n' AND xmin = pg_current_xact_id()::xid
      AND NOT EXISTS (SELECT FROM pg_depend part WHERE (part.classid, part.objid, part.objsubid) = (d.classid, d.objid, 0)
                      AND part.deptype IN ('i', 'e'))
) made(classid, objid), pg_identify_object(classid, objid, 0) o
ORDER BY objid
