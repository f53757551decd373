-- The place, from 0, of the name that draws the highest token with a key. The first wins a tie.
CREATE OR REPLACE FUNCTION reshard.{{function}}(key text, names text[]) RETURNS int LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    name text;
    token bigint;
    highest bigint;
    place int := 0;
    winner int;
BEGIN
    FOREACH name IN ARRAY names LOOP
        token := {{token}};
        IF highest IS NULL OR token > highest THEN
            highest := token;
            winner := place;
        END IF;
        place := place + 1;
    END LOOP;
    RETURN winner;
END $$;
GRANT EXECUTE ON FUNCTION reshard.{{function}} TO PUBLIC;
