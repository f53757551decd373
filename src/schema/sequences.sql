-- Gives a sequence an increment, and restarts it no earlier than `at_least` or its own next value, on
-- `residue` if there is one. It waits for the transactions that drew from it, and voids cached values.
CREATE OR REPLACE FUNCTION reshard.restart_sequence(seq regclass, step bigint, residue numeric, at_least numeric)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    way int := sign(step);
    start numeric;
BEGIN
    EXECUTE format('ALTER SEQUENCE %s INCREMENT BY %s', seq, step);
    EXECUTE format('SELECT last_value::numeric + is_called::int * $1 FROM %s', seq) INTO start
        USING CASE WHEN residue IS NULL THEN step ELSE way END;
    start := way * greatest(way * start, way * at_least);
    start := start + way * coalesce((way * (residue - start) % abs(step) + abs(step)) % abs(step), 0);
    EXECUTE format('ALTER SEQUENCE %s RESTART WITH %s', seq, start);
END $$;

-- Draws values until the next is `at_least` or beyond, unless that takes more than `most`; says
-- whether it did. Unlike setval this cannot repeat a value, and unlike ALTER it never waits.
CREATE OR REPLACE FUNCTION reshard.advance_sequence(seq regclass, at_least numeric, most bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    step bigint := (SELECT seqincrement FROM pg_sequence WHERE seqrelid = seq);
    short numeric;
BEGIN
    LOOP
        short := ceil((at_least - pg_sequence_last_value(seq) - step) / step);
        IF short IS NULL THEN
            EXECUTE format('SELECT ceil(($1 - last_value - is_called::int * $2) / $2) FROM %s', seq) INTO short USING at_least, step;
        END IF;
        IF short <= 0 OR short > most THEN
            RETURN short <= 0;
        END IF;
        PERFORM nextval(seq) FROM generate_series(1, short::bigint);
    END LOOP;
END $$;
