-- Applied after the last step of the schema, so a change here needs a new step.

-- Nodes

-- Transactions that notify commit one at a time, the wait for the disk included. So a frequent write does not call this.
CREATE OR REPLACE FUNCTION announce(news text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify(channel, news) FROM version;
END $$;

-- Refuses a node that has lost its leases. One that passes is not evicted before its statement has ended.
CREATE OR REPLACE FUNCTION fence(me int, lease text DEFAULT NULL, held bigint DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('clawtrio'), me);
    IF NOT EXISTS (SELECT FROM nodes WHERE id = me AND expires_at > clock_timestamp())
        OR (lease IS NOT NULL AND NOT EXISTS (SELECT FROM leases WHERE name = lease AND node = me AND epoch = held))
    THEN
        RAISE 'This node has lost its leases.' USING ERRCODE = 'CT001';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION evict(gone int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('clawtrio'), gone);
    DELETE FROM nodes WHERE id = gone;
    DELETE FROM leases WHERE node = gone;
    PERFORM announce('nodes');
END $$;

CREATE OR REPLACE FUNCTION enrol(process text, life_s float8) RETURNS int LANGUAGE plpgsql AS $$
DECLARE me int;
BEGIN
    PERFORM evict(id) FROM nodes WHERE name = process;
    INSERT INTO nodes (name, expires_at) VALUES (process, clock_timestamp() + life_s * interval '1 s') RETURNING id INTO me;
    PERFORM announce('nodes');
    RETURN me;
END $$;

-- Returns the nodes that are alive.
CREATE OR REPLACE FUNCTION renew(me int, life_s float8) RETURNS SETOF int LANGUAGE plpgsql AS $$
DECLARE dead record;
BEGIN
    PERFORM fence(me);
    UPDATE nodes SET expires_at = clock_timestamp() + life_s * interval '1 s' WHERE id = me;
    FOR dead IN SELECT id, name FROM nodes WHERE expires_at <= clock_timestamp() ORDER BY id LOOP
        -- A frozen node that does not read its results would keep its locks, and hold up the queue of notifications.
        PERFORM pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = dead.name AND usename = user;
        PERFORM evict(dead.id);
    END LOOP;
    RETURN QUERY SELECT id FROM nodes;
END $$;

-- Leases

-- Journals a message, if one is given, and takes the lease if it is free. To its holder it gives the messages after
-- `seen`, as JSON pairs of number and message, and with `is_new` the row and the size of its transcript.
CREATE OR REPLACE FUNCTION take(
    me int, lease text, is_new boolean, seen bigint, new_id text, new_body bytea,
    OUT holder int, OUT held bigint, OUT handed_down bigint, OUT verdict text, OUT known bytea, OUT mail bytea,
    OUT session bytea, OUT transcript_id bigint, OUT transcript_size bigint
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fence(me);
    -- Within a session, this makes the order of the numbers that of the commits.
    PERFORM pg_advisory_xact_lock(hashtextextended(lease, 0));
    SELECT node, epoch, inherited INTO holder, held, handed_down FROM leases WHERE name = lease;
    IF NOT FOUND THEN
        INSERT INTO leases (name, node, inherited)
            SELECT lease, me, coalesce(max(seq), 0) FROM inbox WHERE session_key = lease
            RETURNING node, epoch, inherited INTO holder, held, handed_down;
    END IF;
    IF new_id IS NOT NULL THEN
        SELECT 'ended', body INTO verdict, known FROM outcomes WHERE run_id = new_id
            UNION ALL SELECT 'pending', body FROM inbox WHERE run_id = new_id
            UNION ALL SELECT 'archived', NULL FROM sessions WHERE key = lease AND is_archived;
        IF NOT FOUND THEN
            INSERT INTO inbox (run_id, session_key, body) VALUES (new_id, lease, new_body);
        END IF;
        IF holder <> me THEN
            PERFORM announce(format('mail %s %s', holder, lease));
        END IF;
    END IF;
    IF holder = me THEN
        SELECT string_agg(convert_to('[' || seq || ',', 'UTF8') || body || ']'::bytea, ',' ORDER BY seq) INTO mail
            FROM inbox WHERE session_key = lease AND seq > seen;
        IF is_new THEN
            SELECT s.body, t.id, t.size INTO session, transcript_id, transcript_size
                FROM sessions s LEFT JOIN transcripts t USING (store, file) WHERE s.key = lease;
        END IF;
    END IF;
END $$;

-- Gives up leases, and returns those that stay because a message has come. One that a crash brings back does no harm.
CREATE OR REPLACE FUNCTION release(me int, names json) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE lease text;
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    FOR lease IN SELECT json_array_elements_text(names) ORDER BY 1 LOOP
        PERFORM pg_advisory_xact_lock(hashtextextended(lease, 0));
        IF EXISTS (SELECT FROM inbox WHERE session_key = lease) THEN
            RETURN NEXT lease;
        ELSE
            DELETE FROM leases WHERE name = lease AND node = me;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION broadcast(me int, frames bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE parcel bigint;
BEGIN
    PERFORM fence(me), set_config('synchronous_commit', 'off', true);
    IF length(frames) < 7900 THEN
        PERFORM announce(format('frames %s %s', me, convert_from(frames, 'UTF8')));
    ELSE
        DELETE FROM parcels WHERE sent_at < now() - interval '30 s'
            AND id IN (SELECT id FROM parcels ORDER BY id LIMIT 2 FOR UPDATE SKIP LOCKED);
        INSERT INTO parcels (body) VALUES (frames) RETURNING id INTO parcel;
        PERFORM announce(format('parcel %s %s', me, parcel));
    END IF;
END $$;

-- Writes. Those that are STRICT do nothing when given NULL, so one statement serves every kind of commit.

CREATE OR REPLACE FUNCTION append(in_store text, to_file text, at bigint, bytes bytea) RETURNS bigint STRICT LANGUAGE plpgsql AS $$
DECLARE found_id bigint;
BEGIN
    IF at = 0 THEN
        INSERT INTO transcripts (store, file) VALUES (in_store, to_file) ON CONFLICT DO NOTHING;
    END IF;
    UPDATE transcripts SET size = size + length(bytes) WHERE store = in_store AND file = to_file AND size = at
        RETURNING id INTO found_id;
    IF FOUND THEN
        INSERT INTO chunks SELECT found_id, at + place, substring(bytes FROM place + 1 FOR 262144)
            FROM generate_series(0, length(bytes) - 1, 262144) place;
        RETURN found_id;
    END IF;
    SELECT id INTO found_id FROM transcripts WHERE store = in_store AND file = to_file AND size = at + length(bytes);
    IF NOT FOUND OR read(found_id, at, length(bytes)) <> bytes THEN
        RAISE 'the transcript % was changed through another session key', to_file;
    END IF;
    RETURN found_id;
END $$;

CREATE OR REPLACE FUNCTION read(of_id bigint, at bigint, count int) RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE first bigint := (SELECT max(start) FROM chunks WHERE transcript = of_id AND start <= at);
BEGIN
    RETURN (
        SELECT substring(string_agg(data, '' ORDER BY start) FROM (at - first)::int + 1 FOR count)
        FROM chunks WHERE transcript = of_id AND start >= first AND start < at + count
    );
END $$;

CREATE OR REPLACE FUNCTION put_row(
    of_key text, of_agent text, in_store text, its_file text, at bigint, archived boolean, its_names bytea, its_body bytea
) RETURNS void STRICT LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sessions VALUES (of_key, of_agent, in_store, its_file, at, archived, its_names, its_body)
    ON CONFLICT (key) DO UPDATE
        SET file = its_file, updated_at = at, is_archived = archived, names = its_names, body = its_body
        WHERE sessions.updated_at < at;
END $$;

CREATE OR REPLACE FUNCTION drop_row(of_key text) RETURNS void LANGUAGE sql AS $$ DELETE FROM sessions WHERE key = of_key $$;

-- Renames a transcript, unless `if_unused` and a row still names it. Returns whether it has the new name.
CREATE OR REPLACE FUNCTION archive(of_id bigint, new_file text, if_unused boolean) RETURNS boolean STRICT LANGUAGE plpgsql AS $$
BEGIN
    UPDATE transcripts t SET file = new_file
        WHERE id = of_id AND NOT (if_unused AND EXISTS (SELECT FROM sessions s WHERE (s.store, s.file) = (t.store, t.file)));
    RETURN FOUND;
END $$;

-- `ended` holds [run id, session key, time, body] and `replies` [id, channel, body].
CREATE OR REPLACE FUNCTION settle(ended json, replies json) RETURNS void STRICT LANGUAGE plpgsql AS $$
DECLARE item json; is_news boolean := json_array_length(ended) = 0;
BEGIN
    FOR item IN SELECT json_array_elements(ended) LOOP
        INSERT INTO outcomes (run_id, session_key, ended_at, body)
            VALUES (item->>0, item->>1, (item->>2)::bigint, convert_to(item->>3, 'UTF8')) ON CONFLICT DO NOTHING;
        is_news := is_news OR FOUND;
        DELETE FROM inbox WHERE run_id = item->>0;
    END LOOP;
    FOR item IN SELECT json_array_elements(replies) WHERE is_news LOOP
        INSERT INTO outbox (id, channel, body) VALUES (item->>0, item->>1, convert_to(item->>2, 'UTF8')) ON CONFLICT DO NOTHING;
    END LOOP;
END $$;

-- A body of NULL removes the record. With `is_swap`, it returns false unless the record is `old_body` or missing.
CREATE OR REPLACE FUNCTION put_record(
    me int, of_kind text, its_id bytea, new_body bytea, new_stamp bytea, is_swap boolean, old_body bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fence(me);
    IF new_body IS NULL THEN
        DELETE FROM records WHERE kind = of_kind AND id = its_id;
    ELSE
        INSERT INTO records VALUES (of_kind, its_id, new_body, new_stamp)
        ON CONFLICT (kind, id) DO UPDATE SET body = new_body, stamp = new_stamp
            WHERE NOT is_swap OR records.body = old_body OR records.stamp = new_stamp;
    END IF;
    RETURN FOUND;
END $$;
