"""Two real workers with disks of their own, one real S3 server, and SGLang's router."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest

from ragcache import BackendError
from ragcache.store.keys import digest, span_id
from tests.server.support import PATIENCE, eventually, process
from tests.sglang.server import API_KEY, PLUGIN, PYTHON, Server, free_port
from tests.sglang.test_plugin import MESSAGES, PASSAGES, Client, assert_agrees_with_embedded
from tests.shared.s3 import S3, SECRET
from tests.store.support import last_bit_flipped
from tests.support import run, save_tiny_model


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    model = save_tiny_model(folder / "model", "qwen2")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        s3 = stack.enter_context(S3(tmp_path_factory.mktemp("s3")))
        env = s3.env | {"RAGCACHE_SHARED_STORE": (url := s3.url()), "RAGCACHE_SHARED_TIMEOUT": str(PATIENCE)}
        workers = list(pool.map(stack.enter_context, [Server(model, folder / name, *PLUGIN, env=env) for name in "ab"]))
        router = f"http://127.0.0.1:{(port := free_port())}"
        stack.enter_context(
            process(
                *(PYTHON, "-m", "sglang_router.launch_router", "--host", "127.0.0.1", "--port", port),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "error"),
                *("--api-key", API_KEY, "--policy", "round_robin", "--worker-urls", *(each.url for each in workers)),
                env=workers[0].env,
            )
        )

        def ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"{router}/readiness").json().get("healthy_workers") == 2

        eventually(ready)
        settings = workers[0].settings | {"backend": router, "shared_store": url}
        yield SimpleNamespace(workers=workers, s3=s3, objects=s3.objects(url), settings=settings)


def ask(engine, **options):
    return run(engine, MESSAGES, PASSAGES, **{"policy": "epic", "prefix_cache": False} | options).answer


def files(worker, tenant):
    return list(worker.kv.glob(f"{digest(tenant)}-*"))


def test_one_worker_answers_from_kv_that_only_the_other_computed(cluster, make_engine, monkeypatch):
    first, second = Client(cluster.workers[0], make_engine), cluster.workers[1]
    assert not files(second, first.tenant)
    answer = ask(make_engine(tenant=first.tenant, **second.settings))
    assert (answer.text, answer.usage.note) == (ask(first.engine).text, None)
    assert answer.usage.reused_tokens > 300
    assert ask(make_engine(tenant="another", **second.settings)).usage.reused_tokens == 0
    assert_agrees_with_embedded(first, make_engine, monkeypatch)


def test_ingest_answers_and_erasure_through_the_router(cluster, make_engine):
    engine = make_engine(tenant=(tenant := str(uuid.uuid4())), **cluster.settings)
    assert engine.compute(PASSAGES) > 400
    assert engine.compute(PASSAGES) == engine.compute(PASSAGES) == 0
    assert len({(answer.text, answer.usage.note) for answer in (ask(engine) for _ in range(4))}) == 1
    eventually(lambda: [len(files(worker, tenant)) for worker in cluster.workers] == [4, 4])
    direct = [make_engine(tenant=tenant, **worker.settings) for worker in cluster.workers]
    for each in direct:
        assert [bool(ask(each, policy="exact", prefix_cache=True).usage.reused_tokens) for _ in "12"] == [False, True]

    engine.drop([span_id(PASSAGES[0])])
    eventually(lambda: [len(files(worker, tenant)) for worker in cluster.workers] == [3, 3])
    assert len(cluster.objects.list(f"kv/{digest(tenant)}").collect()) == 3
    assert [ask(each, policy="exact", prefix_cache=True).usage.reused_tokens for each in direct] == [0, 0]


def test_workers_that_share_no_store_are_noticed(cluster, make_engine):
    engine = make_engine(**cluster.settings)
    engine.backend._server["shared"] = False
    with pytest.raises(BackendError, match="several SGLang workers"):
        for _ in range(4):
            engine.held()


def test_damaged_objects_then_a_dead_store_end_in_right_answers(cluster, make_engine):
    first, later = (Client(cluster.workers[0], make_engine) for _ in range(2))
    for text, damage in zip(PASSAGES[1:], (lambda data: data[:-999], last_bit_flipped), strict=False):
        cluster.objects.put(f"kv/{first.engine.key(text)}", damage(first.file(text).read_bytes()))
    for client, note in ((first, "2 of 5"), (later, "5 of 5")):
        answer = ask(make_engine(tenant=client.tenant, **cluster.workers[1].settings), ratio=1.0)
        assert (answer.text, answer.usage.note[:6]) == (ask(client.engine, policy="exact").text, note)
        cluster.s3.__exit__()
    assert "bypassed" in (log := cluster.workers[1].log.read_text()) and SECRET not in log


def test_a_killed_worker_fails_its_request_and_the_others_go_on(cluster, make_engine):
    engine = make_engine(**cluster.settings)
    engine.warm_up()
    streams = [run(engine, "Once upon", policy="exact", max_tokens=1500) for _ in cluster.workers]
    readers = [iter(stream) for stream in streams]
    for reader in readers:
        next(reader)
    cluster.workers[0].__exit__()
    outcomes = []
    for stream in streams:
        try:
            outcomes.append(stream.answer.finish_reason)
        except BackendError as error:
            outcomes.append("Check" in str(error) and "failed")
    assert sorted(outcomes) == ["failed", "length"]
    assert all(run(engine, "Once upon", policy="exact").answer.text for _ in range(4))
