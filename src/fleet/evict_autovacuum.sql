BEGIN
    IF (SELECT relkind FROM pg_class WHERE oid = to_regclass({{relation}})) IN ('r', 'p') THEN
        EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', {{relation}});
    END IF;
END
