"""The socket between exporter and importer: where it is, whom it serves, and bad peers."""

import contextlib
import os
import signal
import socket
import threading
import weakref

import pytest

import ucx_md
from support.sharing import Shared, contents, descriptors, register
from support.waiting import eventually, stays
from ucx_md import peers
from ucx_md._share import keys, offers, sockets, tickets
from ucx_md._share.sockets import MESSAGE, MessageType

pytest_plugins = ["support.peer"]

EXPORT = """
    buffer = ucx_md.alloc(4, shared=True, domains=())
    memoryview(buffer)[:] = b"live"
    buffer.export()
"""


def connect(key):
    connection = sockets.connect(keys.decode(key).ticket)
    connection.settimeout(20)
    return connection


def hung_up(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def test_the_socket_folder_may_be_deep_and_mounted_elsewhere_for_the_importer(spawn, tmp_path):
    folder, moved = tmp_path / ("deep" * 40), tmp_path / "moved"
    folder.mkdir()
    key = spawn(UCXMD_SOCKET_DIR=str(folder))(EXPORT)
    (path,) = folder.iterdir()
    assert path.is_socket()
    assert path.stat().st_mode & 0o777 == 0o600
    assert contents(ucx_md.attach(key)) == b"live"
    folder.rename(moved)
    importer = spawn()
    with pytest.raises(ucx_md.UnreachableError, match="UCXMD_SOCKET_DIR"):
        importer("ucx_md.attach(key)", key=key)
    importer("os.environ['UCXMD_SOCKET_DIR'] = folder", folder=str(moved))
    assert importer("contents(ucx_md.attach(key))") == b"live"


def test_a_socket_file_goes_at_exit_or_when_the_next_exporter_starts(spawn, tmp_path):
    killed, living, last = (spawn(UCXMD_SOCKET_DIR=str(tmp_path)) for _ in range(3))
    (tmp_path / "unrelated").touch()
    killed(EXPORT)
    key = living(EXPORT)
    killed.kill()
    last(EXPORT)
    assert len(os.listdir(tmp_path)) == 3
    assert contents(ucx_md.attach(key)) == b"live"
    assert (living.exit(), last.exit()) == (0, 0)
    assert os.listdir(tmp_path) == ["unrelated"]


def test_a_missing_socket_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("UCXMD_SOCKET_DIR", str(tmp_path / "absent"))
    with pytest.raises(ucx_md.InvalidParamError, match=r"absent.*UCXMD_SOCKET_DIR"):
        Shared().buffer.export()


def test_an_offer_serves_only_its_secret_and_only_until_it_closes():
    offer = peers.Offer(lambda index: os.open(["/dev/null", "/dev/zero"][index], os.O_RDONLY))
    with open(peers.fetch(offer.ticket, 1), "rb") as file:
        assert file.read(2) == b"\0\0"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(ucx_md.UnreachableError, match="out of range"):
        peers.fetch(offer.ticket, 2)
    with pytest.raises(ucx_md.StaleError):
        peers.fetch(tickets.Ticket.unpack(offer.ticket)._replace(secret=bytes(16)).pack())
    offer.close()
    with pytest.raises(ucx_md.StaleError):
        peers.fetch(offer.ticket)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process of another user")
def test_another_user_gets_nothing_even_with_the_key(spawn):
    stranger = spawn()
    with Shared().buffer as buffer:
        code = """
            from ucx_md._share import keys, sockets
            ucx_md.attach(key).close()
            ticket = keys.decode(key).ticket
            os.seteuid(65534)
        """
        stranger(code, key=buffer.export())
        with pytest.raises(ucx_md.UnreachableError, match="same user"):
            stranger("sockets.connect(ticket)")
        # The exporter refuses by itself, whatever the importer checks.
        code = """
            sockets.peer_user = lambda connection: os.geteuid()
            ucx_md.peers.fetch(keys.decode(key).segments[0].data[16:])
        """
        with pytest.raises(ucx_md.UnreachableError, match="broke off"):
            stranger(code)


@pytest.mark.parametrize("message", [b"?", bytes(5000), MESSAGE.pack(99, bytes(16), 0)])
def test_an_importer_that_talks_nonsense_is_dropped_and_loses_its_hold(peer, message):
    memory = Shared()
    alive = weakref.ref(memory)
    with register(memory) as registration:
        key = registration.export()
        connection = connect(key)
        connection.send(MESSAGE.pack(MessageType.LEASE, keys.decode(key).ticket.secret, 1))
        assert connection.recv(100)[0] == MessageType.GRANTED
    del memory
    with connection:
        assert stays(alive)
        connection.send(message)
        assert hung_up(connection)
    assert eventually(lambda: alive() is None)


def test_silent_and_deaf_importers_hold_up_nobody_and_take_few_descriptors(peer):
    key = peer(EXPORT)
    before = peer("descriptors()")
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connect(key))
        deaf = stack.enter_context(connect(key))
        deaf.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for number in range(10**6):
                deaf.send(MESSAGE.pack(MessageType.LEASE, keys.decode(key).ticket.secret, number))
        assert contents(ucx_md.attach(key)) == b"live"
        assert peer("descriptors()") < before + 70
    peer("buffer.close()")
    assert eventually(lambda: peer("descriptors()") < before)


def test_a_stopped_exporter_times_out_and_is_usable_once_it_goes_on(spawn, monkeypatch):
    exporter = spawn()
    key = exporter(EXPORT)
    exporter.process.send_signal(signal.SIGSTOP)
    os.waitpid(exporter.process.pid, os.WUNTRACED)
    with monkeypatch.context() as patch:
        patch.setattr(sockets, "TIMEOUT", 0.1)
        with pytest.raises(ucx_md.UnreachableError, match="did not answer"):
            ucx_md.attach(key)
        with pytest.raises(ucx_md.UnreachableError, match="did not answer"):
            peers.fetch(keys.decode(key).segments[0].data[16:])
    exporter.process.send_signal(signal.SIGCONT)
    assert contents(ucx_md.attach(key)) == b"live"


@pytest.mark.parametrize("reply", [b"", b"?", bytes(5000), MESSAGE.pack(99, bytes(16), 0)])
def test_an_exporter_that_talks_nonsense_is_an_error(reply):
    ticket = tickets.Ticket(tickets.origin()[:16] + os.urandom(16), bytes(16), b"")

    def answer():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(100)
                socket.send_fds(connection, [reply], [listener.fileno()] * 3)

    with Shared().buffer as buffer, socket.socket(type=socket.SOCK_SEQPACKET, family=1) as listener:
        key = keys.encode(keys.decode(buffer.export())._replace(ticket=ticket))
        ucx_md.attach(buffer.export())
        listener.bind(b"\0" + sockets.name_of(ticket.origin))
        listener.listen()
        before = descriptors()
        (thread := threading.Thread(target=answer)).start()
        with pytest.raises(ucx_md.UnreachableError, match="broke off"):
            ucx_md.attach(key)
        with pytest.raises(ucx_md.UnreachableError, match="broke off"):
            peers.fetch(ticket.pack())
        thread.join()
        assert descriptors() <= before


EXHAUST = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    hoard = []
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.dup(2))
"""


def test_running_out_of_descriptors_is_named_and_recovered_from(spawn, monkeypatch):
    starved = spawn()
    key = starved(EXPORT)
    with Shared().buffer as first, Shared().buffer as second:
        starved("ucx_md.attach(key).close()", key=first.export())
        starved(EXHAUST)
        for code in "ucx_md.attach(key)", "os.close(hoard.pop()); ucx_md.attach(key)":
            with pytest.raises(ucx_md.OutOfMemoryError, match="descriptors"):
                starved(code, key=second.export())
        starved("hoard.append(os.dup(2))")
        with monkeypatch.context() as patch, pytest.raises(ucx_md.UnreachableError):
            patch.setattr(sockets, "TIMEOUT", 0.1)
            ucx_md.attach(key)
        starved("for fd in hoard: os.close(fd)")
        assert starved("ucx_md.attach(key).length") == second.length
    assert contents(ucx_md.attach(key)) == b"live"


@pytest.mark.parametrize("folder_too", [False, True])
def test_a_deleted_socket_is_made_again_by_the_next_export(spawn, tmp_path, folder_too):
    (folder := tmp_path / "sockets").mkdir()
    exporter = spawn(UCXMD_SOCKET_DIR=str(folder))
    keys, before = [exporter(EXPORT)], exporter("descriptors()")
    for again in "buffer.export()", EXPORT:
        (path,) = folder.iterdir()
        path.unlink()
        if folder_too:
            folder.rmdir()
        keys.append(exporter(again))
        assert path.is_socket()
    assert eventually(lambda: exporter("descriptors()") == before + 1)  # the second memfd
    assert [contents(ucx_md.attach(key)) for key in keys] == [b"live"] * 3


def test_a_child_that_is_joined_at_exit_can_attach(spawn, tmp_path):
    (folder := tmp_path / "sockets").mkdir()
    exporter = spawn(UCXMD_SOCKET_DIR=str(folder))
    code = """
        import multiprocessing.util  # its exit handler is older than ours, and so runs later

        def child():
            time.sleep(0.3)
            Path(result).write_bytes(contents(ucx_md.attach(key)))
    """
    exporter(code, result=str(tmp_path / "result"))
    exporter(
        "multiprocessing.get_context('fork').Process(target=child).start()", key=exporter(EXPORT)
    )
    assert exporter.exit() == 0
    assert (tmp_path / "result").read_bytes() == b"live"
    assert not os.listdir(folder)


def test_having_no_thread_is_named_and_recovered_from(spawn):
    starved = spawn()
    # No address space has room for such a stack, so the system refuses every thread.
    starve = "import threading; before = descriptors(); threading.stack_size(1 << 60)"
    starved("buffer = ucx_md.alloc(4, shared=True, domains=())")
    for call in "key = buffer.export()", "ucx_md.attach(key).close()":
        starved(starve)
        with pytest.raises(ucx_md.OutOfMemoryError, match="ulimit -u") as caught:
            starved(call)
        assert caught.value.limit == "threads"
        assert starved("threading.stack_size(0); gc.collect(); descriptors() - before") == 0
        starved(call)


def numbered(index):
    fd = os.memfd_create("numbered")
    os.ftruncate(fd, index)
    return fd


def sizes_of(fds):
    for fd in fds:
        yield os.fstat(fd).st_size
        os.close(fd)


def test_a_batch_arrives_in_order_although_the_exporter_ends_the_connection():
    offer, wanted, found = peers.Offer(numbered), [*range(40, 0, -1)], []
    server = offers._current()
    for size in sizes_of(peers.fetch(offer.ticket, wanted)):
        found.append(size)
        if size in (35, 20):
            for client in list(server.unauthenticated):
                server.loop.call_soon_threadsafe(client.close)
            assert eventually(lambda: not server.unauthenticated)
    assert found == wanted


def test_a_batch_stops_at_the_exporters_failure_and_leaves_no_descriptor():
    offer = peers.Offer(lambda index: numbered([5, 6][index]))
    before, batch = descriptors(), sizes_of(peers.fetch(offer.ticket, [1, 0, 2, 0, 1]))
    assert [next(batch), next(batch)] == [6, 5]
    with pytest.raises(ucx_md.UnreachableError, match="out of range"):
        next(batch)
    assert eventually(lambda: descriptors() <= before)
    with pytest.raises(ucx_md.InvalidParamError, match="index"):
        peers.fetch(offer.ticket, [0, -1])
