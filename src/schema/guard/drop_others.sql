DO $$
DECLARE
    other regprocedure;
BEGIN
    FOR other IN {{others}} LOOP
        EXECUTE format('DROP FUNCTION %s', other);
    END LOOP;
END $$;
