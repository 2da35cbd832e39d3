"""After a fork at any moment, each call of the child returns or raises."""

import contextlib
import os
import signal
import threading
import traceback

import pytest

import weightpulse as wp
from support.programs import wait_for
from support.streams import Run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def start_child(work):
    """A child that hangs is ended by its alarm."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def repeating(*works):
    done = threading.Event()

    def repeat(work):
        while not done.is_set():
            with contextlib.suppress(wp.Conflict):
                work()

    threads = [threading.Thread(target=repeat, args=(work,)) for work in works]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("busy_with", ["commits", "fetches", "steps"])
@pytest.mark.parametrize("kind", ["memory", "server"])
def test_a_child_works_or_is_told_why_not(kind, busy_with, tmp_path):
    wp.keygen(tmp_path / "run")
    url = f"memory://{tmp_path.name}" if kind == "memory" else tmp_path / "stream"
    keys = {"secret": tmp_path / "run.secret", "sign_key": tmp_path / "run.key"}
    run = Run(url, background=True, **keys).publish()
    run.publisher.flush()
    with contextlib.ExitStack() as stack:
        if kind == "server":
            url = stack.enter_context(wp.Server(url, connections=64)).url
        store, held = wp.open_store(url), run.blank()
        subscriber = wp.Subscriber(store, held, name="w", **keys)
        update = subscriber.fetch()
        update.commit()

        def publish():
            run.publisher.publish(run.weights, 0)

        works = {
            "commits": [update.commit] * 2,
            "fetches": [subscriber.sync, lambda: subscriber.fetch(0.01)],
            "steps": [publish, run.publisher.workers],
        }[busy_with]

        def use_everything():
            assert store.get("head") is not None
            for call in (subscriber.sync, subscriber.fetch, publish, run.publisher.workers):
                try:
                    call()
                except wp.InvalidArgument as error:
                    if "fork" not in str(error):
                        raise
                    assert call != subscriber.sync or busy_with != "steps"
            fresh = run.blank()
            assert wp.Subscriber(url, fresh, **keys).sync().version.digest == wp.digest(fresh)

        with repeating(*works, lambda: wp.open_store(url).get("head")):
            for _ in range(15):
                assert os.waitpid(start_child(use_everything), 0)[1] == 0
    run.publisher.close()


def test_a_child_that_fetches_reports_as_another_worker(tmp_path):
    run = Run(tmp_path).publish()
    subscriber = wp.Subscriber(tmp_path, run.blank(), name="w")
    subscriber.sync()
    assert run.publisher.wait_for(1, workers=1, timeout=30)
    child = start_child(lambda: (subscriber.sync(), signal.pause()))
    try:
        wait_for(lambda: "2 workers share" in (run.publisher.workers()[0].error or ""))
        run.publish()
        subscriber.sync()
        assert not run.publisher.wait_for(2, workers=1, timeout=0.3)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
