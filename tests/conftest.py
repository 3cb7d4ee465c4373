import atexit
import functools
import gc
import os
import socket
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# The tests already run on every core, where the idle threads of BLAS and OpenMP would spin in each other's way.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

# No test, and no process that one starts, may look for real credentials or a real service. What is not sent to a
# test's server goes to a port that is reserved here and accepts nothing.
_dead_end = socket.socket()
_dead_end.bind(("127.0.0.1", 0))
atexit.register(_dead_end.close)
_DEAD_END = f"http://127.0.0.1:{_dead_end.getsockname()[1]}"
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy-access-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_REGION="us-east-1",
    AWS_ENDPOINT_URL=_DEAD_END,
    AWS_EC2_METADATA_DISABLED="true",  # for boto3
    AWS_METADATA_ENDPOINT=_DEAD_END,  # for obstore, which has no such switch
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    AZURE_STORAGE_ENDPOINT=_DEAD_END,
    AZURE_MSI_ENDPOINT=_DEAD_END,
    GOOGLE_BASE_URL=_DEAD_END,
    GOOGLE_SKIP_SIGNATURE="true",
    NO_PROXY="127.0.0.1",
)


def pytest_collection_finish():
    """Spare the garbage collector from going through all modules and tests again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("STREAMHASH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the reference data is absent; set STREAMHASH_DATA to its folder")
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    """The sizes of the reads from stores on disk."""
    from streamhash.storage.files import LocalFiles

    sizes, read, read_into = [], LocalFiles.read, LocalFiles.read_into
    monkeypatch.setattr(LocalFiles, "read", lambda *args: sizes.append(len(content := read(*args))) or content)
    monkeypatch.setattr(LocalFiles, "read_into", lambda *args: sizes.append(count := read_into(*args)) or count)
    return sizes


@pytest.fixture
def small_cells(monkeypatch):
    """Give even small stores cells, and search those wherever that is possible, whether it pays or not."""
    from streamhash.index import search
    from streamhash.index.cells import build

    monkeypatch.setattr(build, "MIN_ROWS", 50)
    monkeypatch.setattr(build, "N_QUERIES", 16)
    monkeypatch.setattr(build, "COLLAPSE", 10**9)
    monkeypatch.setattr(search, "_MAX_SHARE", float("inf"))


@pytest.fixture
def small_id_tables(monkeypatch):
    """Give even small stores a table of ids and pages of keys."""
    monkeypatch.setattr("streamhash.storage.identity._MAX_SCANNED_ROWS", 20)
    monkeypatch.setattr("streamhash.storage.change._KEYS_IN_COMMIT", 2)


@pytest.fixture(scope="session")
def start_server():
    """Gives the server of a name in `servers`, which is started on first use, with `url` set to an empty folder."""
    import servers

    @functools.cache
    def started(name):
        server = stack.enter_context(getattr(servers, name)())
        server.start()
        return server

    def emptied(name):
        server = started(name)
        server.url, server.intercept = f"{server.scheme}://bucket/{uuid.uuid4().hex}", None
        return server

    with ExitStack() as stack:
        yield emptied


@pytest.fixture
def s3(start_server):
    """Moto's S3."""
    return start_server("Moto")


SERVICES = [
    pytest.param("Moto", marks=pytest.mark.slow),
    *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.thorough]) for name in ("MinIO", "Azurite")),
]


@pytest.fixture(params=SERVICES)
def service(request, start_server):
    """Each object store in turn."""
    return start_server(request.param)


@pytest.fixture(params=["local", *SERVICES])
def store_place(request, tmp_path):
    """The keyword arguments that name an empty store, on disk and then in each object store."""
    if request.param == "local":
        return {"store": tmp_path / "store"}
    server = request.getfixturevalue("start_server")(request.param)
    return {"store": server.url, "storage_options": server.options}


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, worker_dashboard_address="127.0.0.1:0", silence_logs=50) as started:
        yield started


@pytest.fixture
def client(cluster):
    with cluster.get_client() as connected:
        connected.wait_for_workers(2)
        yield connected
