"""One publisher and its subscribers, with numpy."""

import subprocess
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Subscriber
from rdmacm_core.testing.processes import eventually
from tests.support.agents import PATIENCE, URL, share


@pytest.fixture
def reader(agents):
    return agents()


@pytest.fixture
def publisher(agents):
    return Publisher(agents(URL))


@pytest.fixture
def pull(reader, publisher):
    subscriber = Subscriber(reader, publisher.handle)
    return lambda into, timeout=PATIENCE, **options: subscriber.pull(
        into, timeout=timeout, **options
    )


def zeros_like(tensors):
    return {name: np.zeros(each.shape, each.dtype) for name, each in tensors.items()}


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name].tobytes() == theirs[name].tobytes(), name


def test_importing_needs_neither_torch_nor_numpy():
    program = "import sys, rdmacm_core.tensors; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_any_dtype_and_layout_arrives(publisher, pull):
    cube = np.arange(24.0).reshape(2, 3, 4)
    dtypes = (
        "?",
        "i1",
        ">u4",
        "f2",
        "c16",
        "M8[ns]",
        "U5",
        ml_dtypes.bfloat16,
        [("a", "i2"), ("b", "f4")],
    )
    tensors = {str(dtype): np.arange(5).astype(dtype) for dtype in dtypes} | {
        "transposed": cube.T,
        "reversed": cube[::-1, ::2],
        "broadcast": np.broadcast_to(cube[0, 0], (3, 4)),
        "scalar": np.float32(2.5),
        "no axes": np.array(7),
        "empty": np.zeros((3, 0)),
        "n\N{LATIN SMALL LETTER A WITH DIAERESIS}me\n": cube,
    }
    assert publisher.publish(tensors) == 1
    into = zeros_like(tensors)
    assert pull(into) == 1
    assert_equal(into, tensors)


def test_strided_targets_are_filled_and_their_gaps_left_alone(publisher, pull):
    values, backing = np.arange(1, 7).reshape(2, 3), np.zeros((2, 6), int)
    publisher.publish({"a": values, "b": -values})
    into = {"a": backing[:, ::2], "b": np.zeros((3, 2), int).T}
    pull(into)
    assert_equal(into, {"a": values, "b": -values})
    assert not backing[:, 1::2].any()


def test_a_version_is_a_snapshot_and_pull_gives_the_newest(reader, publisher, pull):
    model, into = {"w": np.zeros(3)}, {"w": np.zeros(3)}
    assert Subscriber(reader, publisher.handle).newest(PATIENCE) == 0
    for step in range(1, 6):
        model["w"] += 1
        assert publisher.publish(model) == publisher.version == step
    model["w"] += 1
    assert Subscriber(reader, publisher.handle).newest(PATIENCE) == pull(into) == into["w"][0] == 5
    later = threading.Timer(0.05, publisher.publish, [model], {"version": 40})
    later.start()
    assert (pull(into, after=5), into["w"][0]) == (40, 6)
    later.join()
    with pytest.raises(rdma.InvalidArgument, match="above 40"):
        publisher.publish(model, version=40)
    assert reader.finished() == []


def test_the_layout_and_the_target_may_change_between_versions(publisher, pull):
    for size in 0, 3, 3, 9 << 20, 2:
        tensors = {f"w{size}": np.arange(size, dtype="i4")} if size else {}
        version, into = publisher.publish(tensors), zeros_like(tensors)
        assert pull(into) == version
        assert_equal(into, tensors)


@pytest.mark.parametrize("tied_here", [True, False])
def test_tied_tensors_are_read_once(reader, publisher, pull, tied_here):
    weight, target = np.arange(100_000.0), np.zeros(100_000)
    publisher.publish({"embedding": weight, "head": weight[:]})
    into = {"embedding": target, "head": target[:] if tied_here else target.copy()}
    pull(into)
    assert_equal(into, {"embedding": weight, "head": weight})
    assert weight.nbytes <= reader.stats.bytes_read < 1.1 * weight.nbytes


def test_tensors_that_are_tied_only_here_must_agree(publisher, pull):
    target = np.zeros(3)
    publisher.publish({"a": np.ones(3), "b": np.ones(3)})
    assert pull({"a": target, "b": target}) == 1
    publisher.publish({"a": np.full(3, 2.0), "b": np.full(3, 3.0)})
    with pytest.raises(rdma.InvalidArgument, match="'a' and 'b' are tied here") as caught:
        pull({"a": target, "b": target})
    assert not caught.value.touched and (target == 1).all()


@pytest.mark.parametrize(
    "change, complaint",
    [
        ({"b": np.zeros((3, 2))}, r"'b' has shape \(3, 2\) here, but is published with \(2, 3\)"),
        ({"b": np.zeros((2, 3), "i8")}, "'b' has dtype 'int64' here, but .* 'float64'"),
        ({"b": np.zeros((2, 3), ">f8")}, "'b' has dtype '>f8'"),
        ({"b": np.zeros((2, 3)), "c": np.zeros(1)}, "'c' is not published"),
        ({}, "'b' is published, but missing here"),
        ({"b": np.broadcast_to(0.0, (2, 3))}, "'b' is read-only"),
    ],
)
def test_a_mismatch_names_the_tensor_and_touches_nothing(publisher, pull, change, complaint):
    publisher.publish({"a": np.ones(4), "b": np.ones((2, 3))})
    into = {"a": np.zeros(4)} | change
    with pytest.raises(rdma.InvalidArgument, match=f"{complaint}.*not touched") as caught:
        pull(into)
    assert not caught.value.touched and not into["a"].any()


def test_a_subscriber_may_take_only_some_tensors(publisher, pull):
    publisher.publish({"a": np.ones(4), "b": np.ones(2)})
    into = {"b": np.zeros(2)}
    assert pull(into, strict=False) == 1 and into["b"].all()


@pytest.mark.parametrize("value", [[1.0], None, np.array([{}]), np.ma.array([1], mask=[True])])
def test_what_cannot_be_published_is_named_and_the_last_version_stays(publisher, pull, value):
    publisher.publish({"a": np.ones(1)})
    with pytest.raises((TypeError, rdma.InvalidArgument), match="tensor 'odd'"):
        publisher.publish({"a": np.ones(1), "odd": value})
    assert pull({"a": np.zeros(1)}) == publisher.version == 1


def test_waiting_in_vain_touches_nothing(publisher, pull):
    publisher.publish({"a": np.ones(1)})
    pull({"a": np.zeros(1)})
    for timeout in 0, 0.05:
        with pytest.raises(rdma.Timeout, match="not touched") as caught:
            pull({"a": np.zeros(1)}, after=1, timeout=timeout)
        assert not caught.value.touched


def test_a_publisher_that_dies_under_a_pull_leaves_an_error_that_says_so(agents, reader):
    def publish(parent):
        publisher = Publisher(rdma.Agent(URL))
        publisher.publish({"a": np.ones(64 << 20, "u1")})
        parent.tell(publisher.handle)
        parent.hear()

    process, target = agents.fork(publish), np.zeros(64 << 20, "u1")
    subscriber = Subscriber(reader, process.hear())
    start_read = reader.start_read

    def die_at_the_first_batch(local, handle, spans, **options):
        if spans is not None:
            process.kill()
        return start_read(local, handle, spans, **options)

    reader.start_read = die_at_the_first_batch
    with pytest.raises(ConnectionError, match="may hold a mix") as caught:
        subscriber.pull({"a": target}, timeout=PATIENCE)
    assert caught.value.touched


def test_a_closed_publisher_and_a_strange_handle_are_told_apart(agents, reader, publisher, pull):
    publisher.close()
    with pytest.raises(rdma.InvalidArgument, match="publisher has closed"):
        pull({})
    with pytest.raises(rdma.InvalidState):
        publisher.publish({})
    for content in b"x", bytes(1000), bytes(2 << 20):
        with pytest.raises(rdma.InvalidArgument, match="not a Publisher's"):
            Subscriber(reader, share(agents(URL), content)).pull({}, timeout=PATIENCE)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_subscriber_lets_go_of_its_tensors(reader, publisher, closed):
    publisher.publish({"a": np.ones(4)})
    subscriber, target = Subscriber(reader, publisher.handle), np.zeros(4)
    subscriber.pull({"a": target}, timeout=PATIENCE)
    alive = weakref.ref(target)
    if closed:
        subscriber.close()
    else:
        del subscriber
    del target
    assert eventually(lambda: alive() is None, PATIENCE)


@pytest.mark.parametrize("refuser", ["register", "start_read"])
def test_gpu_memory_that_the_path_cannot_reach_goes_through_the_host(
    monkeypatch, reader, publisher, pull, refuser
):
    """An array poses as a GPU's, and the agent refuses it as a driver or a path would."""
    monkeypatch.setattr("rdmacm_core.tensors.arrays.Array.on_gpu", True)
    target, real, refused = np.zeros(1001), getattr(reader, refuser), []

    def refuse(first, *arguments, **options):
        if len(first[0] if isinstance(first, list) else first) == target.nbytes:
            refused.append(first)
            raise rdma.Unsupported("no device memory")
        return real(first, *arguments, **options)

    monkeypatch.setattr(reader, refuser, refuse)
    for version in 1, 2:
        publisher.publish({"w": np.full(1001, float(version))})
        assert pull({"w": target}) == version and (target == version).all()
    assert len(refused) == 1
