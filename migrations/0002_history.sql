CREATE TABLE reshard.event (
    move   text NOT NULL REFERENCES reshard.move ON DELETE CASCADE,
    id     bigint GENERATED ALWAYS AS IDENTITY,
    at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    who    text NOT NULL,  -- the user, host and process, as the process tells them
    role   text NOT NULL DEFAULT session_user,
    kind   text NOT NULL,
    text   text NOT NULL,
    detail text,           -- it may quote a row's key, or a hook's output
    PRIMARY KEY (move, id)
);
