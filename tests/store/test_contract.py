"""What every store must do. Set TEST_REAL_BUCKET to a bucket's name to check Cloud Storage itself."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.clock import Clock
from runner.outcome import RunError
from runner.store import Store, backend_for
from runner.store.base import ABSENT, Conflict
from runner.store.documents import OwnedDocument, load
from runner.store.location import Location
from tests.rig.server import Reply, error, error_page, in_turn

REAL_BUCKET = os.environ.get("TEST_REAL_BUCKET")


def store_at(text):
    return Store(backend_for(Location.parse(text).as_folder()), Clock())


@pytest.fixture
def fake(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
    return store_at("gs://landing/störe")


@pytest.fixture(params=["folder", "fake"] + ["real"] * bool(REAL_BUCKET))
def store(request, tmp_path):
    if request.param == "fake":
        return request.getfixturevalue("fake")
    return store_at(f"gs://{REAL_BUCKET}/{uuid.uuid4()}" if request.param == "real" else str(tmp_path / "störe"))


def test_writes_and_deletes_honour_their_preconditions(store):
    name = "a b/ü#?%.json"
    assert store.read(name) is None
    first = store.write(name, b"one", ABSENT)
    second = store.write(name, b"two", first)
    for stale in (ABSENT, first):
        with pytest.raises(Conflict):
            store.backend.write(name, b"three", stale)
    store.delete_if_unchanged(name, first)
    assert (store.read(name).data, store.read(name).generation) == (b"two", second)

    for _ in range(2):
        store.delete_if_unchanged(name, second)
    assert store.read(name) is None
    with pytest.raises(Conflict):
        store.backend.write(name, b"three", second)


def test_one_of_many_racing_creates_wins(store):
    def create(number):
        try:
            return Store(store.backend, Clock()).write("race", bytes([number]), ABSENT) and number
        except Conflict:
            return None

    with ThreadPoolExecutor(12) as pool:
        winners = [number for number in pool.map(create, range(12)) if number is not None]
    assert winners == list(store.read("race").data)


def test_a_listing_is_whole_and_in_order(store, gcs):
    gcs.page_size = 2
    generations = {
        name: store.write(name, b"12", None) for name in ["in/c", "in/a", "in/sub/b", "in/b", "inside", "out"]
    }
    listed = [(entry.name, entry.generation, entry.size) for entry in store.list("in/")]
    assert listed == [(name, generations[name], 2) for name in ["in/a", "in/b", "in/c", "in/sub/b"]]


def test_a_large_object_arrives_whole(store):
    data = os.urandom(9_000_000)
    store.write("large", data, ABSENT)
    assert store.read("large").data == data


@pytest.mark.parametrize("place", ["gs://no-such-bucket/x", "{}/no/such/folder"])
def test_a_missing_place_is_not_an_empty_one(fake, tmp_path, place):
    with pytest.raises(RunError, match="does not exist"):
        list(store_at(place.format(tmp_path)).list(""))


def test_a_write_whose_reply_was_lost_counts_once(fake, gcs):
    def lose_first_reply(request, answer):
        gcs.fault = None
        answer()
        return error(503)

    document = OwnedDocument(fake, "lease.json", "me", ABSENT)
    gcs.fault = lose_first_reply
    document.save({"step": 1})
    document.save({"step": 2})
    assert (load(fake, "lease.json", dict).body["step"], gcs.throttled) == (2, [])


@pytest.mark.parametrize("gone", [error(404, reason="notFound"), error_page(410)])
def test_an_upload_whose_session_is_gone_starts_over(fake, gcs, gone):
    gcs.fault = in_turn(lambda request: request.method == "PUT", gone)
    fake.write("large", bytes(9_000_000), ABSENT)
    assert (len(fake.read("large").data), gcs.fault.left) == (9_000_000, [])


@pytest.mark.parametrize("size", [1000, 9_000_000])
def test_data_damaged_on_its_way_is_sent_again_and_replaces_nothing(fake, gcs, size):
    data, after_damage = b"x" * size, []

    def damage(request, answer):
        if b"xxxx" not in request.body or after_damage:
            return answer()
        request.body = request.body.replace(b"xxxx", b"xxxy", 1)
        reply = answer()
        after_damage.append(gcs.get("störe/kept"))
        return reply

    generation = gcs.put("störe/kept", b"old")
    gcs.fault = damage
    fake.write("kept", data, str(generation))
    assert (after_damage, gcs.get("störe/kept") == data) == ([b"old"], True)


def test_a_read_outlasts_passing_faults(fake, gcs):
    gcs.put("störe/kept", b"whole")
    damaged = Reply(200, b"holed", {"x-goog-hash": "crc32c=AAAAAA=="})
    gcs.fault = in_turn(bool, damaged, error_page(504), error(403, reason="rateLimitExceeded"))
    assert fake.read("kept").data == b"whole"


@pytest.mark.parametrize(
    ("reason", "message", "advises_role"),
    [
        ("retentionPolicyNotMet", "Object 'x' is subject to bucket's retention policy.", False),
        ("objectUnderActiveHold", "Object 'x' is held.", False),
        ("forbidden", "Object 'x' is under active Event-Based hold and cannot be deleted.", False),
        ("forbidden", "No storage.objects.delete access to retention/hold.", True),
    ],
)
def test_a_role_is_advised_only_where_it_would_help(fake, gcs, reason, message, advises_role):
    gcs.fault = lambda *_: error(403, message, reason)
    for call in (lambda: fake.write("x", b"", None), lambda: fake.delete_if_unchanged("x", "1")):
        with pytest.raises(RunError, match=message) as raised:
            call()
        assert ("roles/" in str(raised.value)) == advises_role


def test_a_local_copy_with_the_same_times_is_another_generation(tmp_path):
    store, path = store_at(str(tmp_path)), tmp_path / "ready"
    seen = store.write("ready", b"go", None)
    times = path.stat()
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"go")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    store.delete_if_unchanged("ready", seen)
    assert path.exists()
