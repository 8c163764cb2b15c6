-- Any role may listen and notify on any channel that it can name.
ALTER TABLE version ADD channel text NOT NULL DEFAULT 'clawtrio_' || replace(gen_random_uuid()::text, '-', '');
-- Random for each write, so that one which is sent again can tell that it has had its effect.
ALTER TABLE records ADD stamp bytea;
-- So that sessions are counted from the index alone.
DROP INDEX sessions_updated_at_idx;
CREATE INDEX ON sessions (updated_at) INCLUDE (agent);
