"""Searches every store that Turnkeep writes to."""

from redis.asyncio import Redis

# Returns whether any key or value contains ARGV[1]. A script is atomic, so no key changes its type while it is read.
_SEARCH_KEYS_SCRIPT = """
local function read_values(key)
    local key_type = redis.call('TYPE', key).ok
    if key_type == 'list' then return redis.call('LRANGE', key, 0, -1) end
    if key_type == 'zset' then return redis.call('ZRANGE', key, 0, -1) end
    return {redis.call('GET', key) or ''}
end
for _, key in ipairs(redis.call('KEYS', '*')) do
    if (key .. table.concat(read_values(key))):find(ARGV[1], 1, true) then return 1 end
end
return 0
"""


async def list_tables(database):
    """The shards of Citus, whose names end with a number, are omitted."""
    rows = await database.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'turnkeep' AND tablename !~ '\\d$'")
    return [row[0] for row in rows]


async def find_stores_containing(stack, word):
    """Return the names of the tables that contain `word`, as text or as bytes, plus "redis" and "logs" if they do."""
    store_names = set()
    for table in await list_tables(stack.database):
        query = f"SELECT bool_or(strpos(r::text, $1) + strpos(r::text, $2) > 0) FROM turnkeep.{table} r"
        if await stack.database.fetchval(query, word, word.encode().hex()):
            store_names.add(table)

    async with Redis.from_url(stack.environment["TURNKEEP_REDIS_URL"]) as redis:
        if await redis.eval(_SEARCH_KEYS_SCRIPT, 0, word):
            store_names.add("redis")

    if word in stack.log.read_text():
        store_names.add("logs")
    return store_names
