CREATE TABLE reshard.move (
    name           text PRIMARY KEY,
    id             text NOT NULL,   -- random; part of the names of slots and publications
    essence        jsonb NOT NULL,  -- the part of the plan that may not change
    layout         jsonb NOT NULL,
    state          jsonb NOT NULL,
    term           bigint NOT NULL DEFAULT 0,
    progress       jsonb NOT NULL DEFAULT '{}',
    steering       jsonb NOT NULL DEFAULT '{}',  -- what `pause` and `throttle` have set
    blocked_reason text,            -- the last error, until a step succeeds
    needs_person   boolean NOT NULL DEFAULT false,
    started_at     timestamptz NOT NULL DEFAULT now(),
    driver_seen_at timestamptz NOT NULL DEFAULT now()
);

-- What a command asks of the driver. It counts while the command holds the advisory lock on its id.
CREATE TABLE reshard.wish (
    id      integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    move    text NOT NULL REFERENCES reshard.move ON DELETE CASCADE,
    request jsonb NOT NULL,
    answer  jsonb
);
