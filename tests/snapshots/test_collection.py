"""Collection beside saves, forks and deletions that crash or freeze at any request."""

import itertools
import random
import secrets
import threading
from contextlib import suppress
from functools import partial

import pytest

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.snapshots import caches, known_chunks, packs, transactions
from hermes_tasks.snapshots.collection import ABANDONED_INTENT_SECONDS
from hermes_tasks.snapshots.errors import StoreFullError
from hermes_tasks.snapshots.markers import CONDEMNED, MARKING, get_step_key, read_markers
from hermes_tasks.snapshots.transactions import TransactionExpiredError
from support.memory_store import ALL_KINDS, Crash, InlineExecutor, World, crash, make_chunk

A, B, C, SECRET = map(make_chunk, ("a", "b", "c", "secret"))
GRACE = TIMINGS.collection_grace


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(200 if metafunc.config.getoption("every_case") else 4))


@pytest.fixture(autouse=True)
def _quick_and_ordered(monkeypatch):
    monkeypatch.setattr(packs, "ThreadPoolExecutor", InlineExecutor)
    monkeypatch.setattr(transactions, "STEP_MAX_AGE", 0)
    # The caches are kept in memory, for as long as the test has a connection to each.
    connect, kept = caches.sqlite3.connect, {}

    def connect_in_memory(path, **options):
        uri = path and f"file:{path}?mode=memory&cache=shared"
        if uri and uri not in kept:
            kept[uri] = connect(uri, uri=True, check_same_thread=False)
        return connect(uri, uri=True, **options)

    monkeypatch.setattr(caches.sqlite3, "connect", connect_in_memory)
    yield
    for connection in kept.values():
        connection.close()


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def iter_worlds(tmp_path):
    """Yield numbered worlds where "kept" has A, "other" has B and a deleted one had A, C and SECRET."""
    for position in itertools.count():
        world = World(tmp_path / str(position))
        user = world.user()
        user.save("deleted", A, C, SECRET)
        user.save("kept", A)
        user.save("other", B)
        user.delete("deleted")
        world.now += GRACE
        yield position, world


def check_settles(world):
    """Check that every record is whole, now and after the collections that leave nothing else."""
    world.check_records()
    world.now += ABANDONED_INTENT_SECONDS
    assert world.settle() == ([], False)
    assert world.list_chunks() == sorted(world.check_records())
    assert not world.keys("ns/intents")


def test_a_deleted_sessions_bytes_leave_a_shared_pack_after_the_grace_period(tmp_path):
    _, world = next(iter_worlds(tmp_path))
    collector, heads = world.user("collector"), {key: world.objects[key] for key in world.keys("ns/sessions")}
    collector.collect()
    world.now += GRACE - 60
    collector.collect()
    assert world.holds(SECRET)
    world.now += 60
    collector.collect()
    assert not world.holds(SECRET)
    assert world.list_chunks() == sorted(world.check_records())
    assert heads == {key: world.objects[key] for key in world.keys("ns/sessions")}

    world.user().save("again", A, SECRET)  # the worker's cache still has both in the old pack
    world.check_records()
    assert len(world.list_chunks()) == len({digest for _, digest in world.list_chunks()})


def test_an_unchanged_store_is_only_listed(tmp_path):
    _, world = next(iter_worlds(tmp_path))
    world.settle()
    collector, objects = world.user("collector"), dict(world.objects)
    world.settle(collector)
    assert world.objects == objects
    assert {key.split("/")[1] for kind, key in collector.bucket.requests if kind != "list"} == {"collection"}


def test_carrying_the_heads_trees_over_writes_only_the_head(world):
    user = world.user()
    user.save("s", A)
    user.bucket.requests.clear()
    user.fork("s", "s")
    assert [key.split("/")[3] for kind, key in user.bucket.requests if kind in ("create", "delete")] == [
        "heads"
    ]


WRITES = {
    "save": lambda user: user.save("new", A, C, make_chunk("new")),
    "fork": lambda user: user.fork("other", "new"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("collections", [1, 2, 5])
def test_a_frozen_writer_commits_a_whole_record_or_none(tmp_path, write, collections):
    def meanwhile(world):
        world.user("another").delete("other")
        for _ in range(collections):
            world.now += GRACE
            world.user("collector").collect()

    failures = 0
    for position, world in iter_worlds(tmp_path):
        user = world.user()
        try:
            if not user.interrupt(position, partial(meanwhile, world), partial(WRITES[write], user)):
                break
        except TransactionExpiredError:
            failures += 1
            assert not world.keys("ns/sessions/new") + world.keys("ns/intents")
            WRITES["save"](user)
        check_settles(world)
    assert bool(failures) == (collections > 1)


@pytest.mark.parametrize("write", WRITES)
def test_a_writer_may_crash_at_any_request(tmp_path, write):
    for position, world in iter_worlds(tmp_path):
        user = world.user()
        if not user.interrupt(position, crash, partial(WRITES[write], user)):
            break
        check_settles(world)
    assert position > 5


def collect_twice(world, user):
    user.collect()
    world.now += GRACE
    user.collect()


def move_files(world):
    """Leave B and C only in a session that is listed before the ones that had them."""
    user = world.user()
    user.fork("other", "a")
    user.delete("other")
    user.save("b", C)


def overtake(world):
    """Have another collector finish, and then a save use whatever is left."""
    move_files(world)
    collect_twice(world, world.user("second"))
    world.user().save("c", A, B, C, SECRET)


@pytest.mark.parametrize(
    "interruption", [lambda _: crash(), move_files, overtake], ids=["crash", "fork", "overtake"]
)
def test_a_collector_may_crash_or_freeze_at_any_request(tmp_path, request, interruption):
    # To stop before a read is nearly the same as to stop before the next request of another kind.
    kinds = ALL_KINDS if request.config.getoption("every_case") else ("create", "delete", "continue")
    for position, world in iter_worlds(tmp_path):
        user = world.user("collector")
        work = partial(collect_twice, world, user)
        if not user.interrupt(position, partial(interruption, world), work, kinds):
            break
        check_settles(world)
    assert position > 8


def test_files_that_move_during_every_listing_are_kept(world):
    user, collector = world.user(), world.user("collector")
    roots = (f"moving{number}" for number in itertools.count())
    holder = next(roots)
    for root, chunk in ((holder, A), ("garbage", B), ("kept", C)):
        user.save(root, chunk)
    user.delete("garbage")

    def move(kind, _key):
        nonlocal holder
        if kind == "continue":  # the listing will not see a new folder
            source, holder = holder, next(roots)
            user.fork(source, holder)
            user.delete(source)

    collector.bucket.on_request = move
    world.settle(collector)
    assert not world.holds(B)
    assert user.store.read_head(holder)
    check_settles(world)


def test_a_frozen_collector_deletes_no_intent_of_a_later_collection(world):
    user, frozen = world.user(), world.user("frozen")
    user.save("s", A)

    def begin_a_collection(_kind, key):
        if key == "ns/intents":
            frozen.bucket.on_request = lambda *_: None
            user.bucket.create(get_step_key(user.store, MARKING), b"")
            user.fork("s", "fork")

    frozen.bucket.on_request = begin_a_collection
    frozen.collect()
    assert world.keys("ns/intents")


class Scheduler:
    """Runs one thread at a time, and at each request may crash it, freeze it or switch to another."""

    def __init__(self, world, rng):
        self.world, self.rng = world, rng
        self.turns, self.wake_at, self.errors = {}, {}, []

    def run(self, actors):
        self.turns = {user: threading.Semaphore(0) for user in actors}
        self.wake_at = dict.fromkeys(actors, 0)
        threads = [threading.Thread(target=self._act, args=item, daemon=True) for item in actors.items()]
        for thread in threads:
            thread.start()
        self._hand_on()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]

    def _act(self, user, actions):
        self.turns[user].acquire()
        user.bucket.on_request = partial(self._on_request, user)
        try:
            for action in actions:
                with suppress(Crash, TransactionExpiredError):
                    action()
                self.world.check_records()
                self._pause(user, self.rng.uniform(0, GRACE))
        except Exception as error:
            self.errors.append(error)
        del self.wake_at[user]
        self._hand_on()

    def _on_request(self, user, kind, _key):
        chance = self.rng.random() / (5 if kind in ("create", "delete") else 1)
        if chance < 0.005:
            raise Crash
        if chance < 0.08:
            self._pause(user, self.rng.uniform(0, 3 * GRACE if chance < 0.02 else GRACE / 4))

    def _pause(self, user, seconds):
        self.wake_at[user] = self.world.now + seconds
        self._hand_on()
        self.turns[user].acquire()

    def _hand_on(self):
        if self.wake_at:
            user = min(self.wake_at, key=self.wake_at.get)
            self.world.now = max(self.world.now, self.wake_at[user])
            self.turns[user].release()


def test_every_record_is_whole_after_a_random_interleaving(world, monkeypatch, seed):
    rng, roots, chunks = random.Random(seed), "pqr", [make_chunk(number) for number in range(10)]
    monkeypatch.setattr(secrets, "token_hex", lambda size: rng.randbytes(size).hex())
    monkeypatch.setattr(known_chunks, "ALWAYS_CHECKED_PACKS", seed % 2 * 16)

    def write(user):
        root, chance = rng.choice(roots), rng.random()
        if chance < 0.4:
            user.save(root, *rng.sample(chunks, 3))
        elif chance < 0.65:
            user.fork(rng.choice(roots), root)
        elif chance < 0.75:
            user.snapshot(root)
        else:
            user.delete(root)

    writers, collectors = [world.user(name) for name in "xyz"], [world.user(name) for name in "mn"]
    actors = {user: [partial(write, user)] * 16 for user in writers}
    Scheduler(world, rng).run(actors | {user: [user.collect] * 12 for user in collectors})
    assert read_markers(world.user().store).step > 4
    check_settles(world)


@pytest.mark.parametrize("damaged", ["head", "manifest", "lost manifest"])
def test_nothing_is_collected_that_an_unreadable_record_might_need(world, damaged):
    user = world.user()
    user.save("s", C)
    user.save("s", A)
    user.save("s", A, B)
    user.save("theirs", SECRET, profile="other")
    user.delete("theirs")
    pack = user.store.read_head("s").contents.workspace.manifest.pack
    key = max(world.keys("ns/sessions/s")) if damaged == "head" else f"ns/packs/{pack}"
    intact = world.objects[key]
    world.damage(key)
    if damaged == "lost manifest":
        del world.objects[key]

    report = world.settle()
    assert ([error.key for error in report.damaged], report.is_blocked) == ([key], True)
    assert world.holds(C)
    assert not world.holds(SECRET)  # another profile has packs of its own

    world.objects[key] = intact
    check_settles(world)
    assert not world.keys("ns/collection/damaged")


def test_a_lost_pack_is_reported_and_blocks_nothing(world):
    user = world.user()
    lost = f"ns/packs/{user.save('first', A).manifest.pack}"
    user.save("s", A, B)
    user.save("garbage", SECRET)
    user.delete("first")
    user.delete("garbage")
    del world.objects[lost]
    report = world.settle()
    assert ([str(error) for error in report.damaged], report.is_blocked) == (
        [f"The object {lost} in the store is missing"],
        False,
    )
    assert not world.holds(SECRET)
    user.save("s", A, B)
    user.save("s", A, B)
    check_settles(world)
    assert not world.keys("ns/collection/damaged")


@pytest.mark.parametrize("collections", [1, 2])
def test_a_damaged_step_is_left_behind_at_once(tmp_path, collections):
    _, world = next(iter_worlds(tmp_path))
    user = world.user()
    for _ in range(collections):
        world.now += GRACE
        user.collect()
    world.damage(get_step_key(user.store, read_markers(user.store).step))
    user.save("before", A, C)
    user.collect()
    count = len(world.list_chunks())
    user.save("after", A, C)
    assert len(world.list_chunks()) == count
    check_settles(world)


def test_records_that_are_copied_back_during_a_collection_keep_their_chunks(world):
    user = world.user()
    user.save("s", A, B)
    user.save("kept", A)
    backup = dict(world.objects)
    for is_late in (False, True):
        for key in world.keys("ns/sessions/s"):
            del world.objects[key]
        world.now += GRACE
        user.collect()
        assert read_markers(user.store).kind == CONDEMNED
        if is_late:
            world.settle()
            assert world.keys("ns/repacked")
        world.objects.update(backup)
        check_settles(world)


def test_a_save_may_use_either_generation_of_a_pack_from_a_backup(tmp_path):
    _, world = next(iter_worlds(tmp_path))
    originals, user = {key: world.objects[key] for key in world.keys("ns/packs")}, world.user()
    world.settle()
    world.objects = originals | {key: it for key, it in world.objects.items() if "/collection/" not in key}
    user.interrupt(0, world.user("collector").collect, partial(user.save, "new", SECRET), kinds=["create"])
    check_settles(world)


def test_a_full_store_is_collected(world):
    user, chunks = world.user(), [make_chunk(number, 20_000) for number in range(40)]
    user.save("s", *chunks)
    user.save("kept", chunks[0])
    world.settle()
    user.delete("s")

    def check_room(size):
        if sum(len(data) for data, _ in world.objects.values()) + size > capacity:
            raise StoreFullError

    capacity, world.check_room = sum(len(data) for data, _ in world.objects.values()), check_room
    check_settles(world)


def test_heads_are_not_pruned_while_a_collection_marks(world):
    user = world.user()
    for chunk in (A, B, C):
        user.save("s", chunk)
    user.bucket.create(get_step_key(user.store, MARKING), b"")
    user.collect()
    assert len(user.store.list_generations("s")) == 3
    user.collect()
    assert len(user.store.list_generations("s")) == 2
