INSERT INTO reshard.event (move, who, kind, text, detail)
SELECT name, new.* FROM reshard.move, jsonb_to_record($2) new(who text, kind text, text text, detail text)
WHERE name = $1 AND new.kind IS NOT NULL
  AND (new.kind <> 'failure' OR new.detail IS DISTINCT FROM (SELECT detail FROM reshard.event WHERE move = $1 ORDER BY id DESC LIMIT 1))
