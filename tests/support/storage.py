"""Measuring what calls leave in Redis."""

import base64
import random

WORDS = ["parser", "lexer", "buffer", "socket", "thread", "render", "config", "stream", "crypto", "index"]


def build_log(size=49_900):
    chance, text = random.Random(1), ""
    while len(text) < size:
        a, b, c = chance.choices(WORDS, k=3)
        text += chance.choice(
            [
                f"[{len(text) * 100 // size:3}%] Building CXX object src/{a}/CMakeFiles/{b}.dir/{c}.cpp.o\n",
                f"src/{a}/{b}.cpp:{chance.randrange(2000)}:{chance.randrange(80)}: warning: unused '{c}'\n",
                f"test_{a}_{b} ... ok ({chance.random():.3f}s) {chance.getrandbits(32):08x}\n",
            ]
        )
    return text[:size]


def noise(size=49_900):
    """Text that compresses to three quarters at best."""
    return base64.encodebytes(random.Random(1).randbytes(size)).decode()[:size]


def bytes_of(fleet, pattern):
    return sum(fleet.redis.admin.memory_usage(key, samples=0) or 0 for key in fleet.keys(pattern))


def charged(fleet, profile):
    """Return the bytes charged to the profile's sessions, after checking the sum against their ledgers."""
    script = """
    local totals, sums = redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES'), {}
    for index = 1, #totals, 2 do
      local ledger, sum, entries = 'hermes:results:' .. totals[index], 0, 0
      for _, size in ipairs(redis.call('HVALS', ledger .. ':bytes')) do sum = sum + size end
      for _, set in ipairs({'', ':droppable', ':unread'}) do
        entries = entries + redis.call('ZCARD', ledger .. set)
      end
      local surplus = entries - redis.call('HLEN', ledger .. ':bytes')
      table.insert(sums, {totals[index], totals[index + 1], sum, surplus})
    end
    return sums"""
    rows = {name: rest for name, *rest in fleet.redis.admin.eval(script, 1, f"hermes:stored:{profile}")}
    total = int(rows.pop("*", [0])[0])
    assert all((int(own), surplus) == (summed, 0) for own, summed, surplus in rows.values()), rows
    assert total == sum(summed for _, summed, _ in rows.values())
    return total


def age_ledgers(fleet, seconds):
    """Move the expiry of every ledger entry closer, as if that much time had passed."""
    script = """
    for _, name in ipairs(KEYS) do
      local members = redis.call('TYPE', name).ok == 'zset' and redis.call('ZRANGE', name, 0, -1) or {}
      for _, member in ipairs(members) do
        redis.call('ZINCRBY', name, ARGV[1], member)
      end
    end"""
    keys = fleet.keys("results:*", "expiring")
    fleet.redis.admin.eval(script, len(keys), *keys, -1000 * seconds)
